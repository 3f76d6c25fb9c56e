"""The agent, which starts and watches the workers of one node, and the worker itself. Every placement uses both."""
