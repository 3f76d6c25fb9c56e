"""The SPANK plugin: building it, registering it in plugstack.conf, and checking it."""
