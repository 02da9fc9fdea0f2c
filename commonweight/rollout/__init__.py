"""The sampling rule, and the engines that sample turns by it."""
