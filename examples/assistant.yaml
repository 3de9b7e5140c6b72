# The placeholders are filled from the session's state before every model call.
#   cuecard run "Who am I?" --agent examples/assistant.yaml --state user_name=Ada
name: assistant
description: A friendly assistant that knows who it is talking to.
instruction: |
  You are talking to {user_name}. Greet them by name.
  Answer in {language}.
variables:
  language: {type: string, default: English}
