"""The drafters of DeepSeek-V4.1 and V4."""
