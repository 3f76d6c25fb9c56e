"""What the driver, the agents and the workers send to each other, and how it is turned into bytes."""
