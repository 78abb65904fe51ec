"""The devices that tests run on: the CPU, the simulated device of tests/device, and a GPU."""
