"""The shared vocabulary: messages, events, state and errors."""
