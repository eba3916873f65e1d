"""The kinds of drafter. Each is a config, a layout and a model."""
