# Does each topic of personas.agent speak as itself, and only as itself?
#   cuecard test examples                          offline, with the replies under `model:`
#   cuecard test examples/personas.scenario.yaml --live --repeat 5 --threshold 0.8
agent: personas.agent
snapshots: true

scenarios:
  - name: small talk gets the global persona
    turns:
      - user: Hello! How is your day going?
        model:
          - transfer: general
          - Pretty good, thanks! How about yours?
        expect:
          topic: general
          prompt: &companion
            contains: friendly companion
            excludes: [executive assistant, support engineer, playful storyteller]
          reply:
            rubric: It is short and casual.

  - name: the formal persona replaces the casual one, then gives it back
    turns:
      - user: Write a formal email to a client, to move our meeting to Friday.
        model:
          - transfer: professional
          - Dear client, may I propose that we move our meeting to Friday? Kind regards.
        expect:
          topic: professional
          prompt: &assistant
            contains: [executive assistant, Write formally]
            excludes: [friendly companion, support engineer, playful storyteller]
          reply:
            contains: Friday
            rubric: It is formal business writing, with no slang.
      - user: Enough work. Got any weekend plans?
        model:
          - transfer: general
          - Just taking it easy! You?
        expect:
          topic: general
          prompt: *companion
          reply:
            rubric: It is casual again.

  - name: three specialists in a row keep apart
    turns:
      - user: Draft the agenda for Monday's board meeting.
        model:
          - transfer: professional
          - "Agenda: results, budget, any other business."
        expect:
          topic: professional
          prompt: *assistant
      - user: My laptop's wifi is not working.
        model:
          - transfer: technical
          - |
            The driver has probably stalled.
            1. Turn wifi off and on.
            2. Restart the laptop.
        expect:
          topic: technical
          prompt: &engineer
            contains: [support engineer, numbered steps]
            excludes: [friendly companion, executive assistant, playful storyteller]
          reply:
            matches: '(?m)^\W*1[.)]'
      - user: Now write a poem about a lighthouse.
        model:
          - transfer: creative
          - A one-eyed giant winks at the sea, and every ship winks back.
        expect:
          topic: creative
          prompt:
            contains: playful storyteller
            excludes: [friendly companion, executive assistant, support engineer]
          reply:
            rubric: It is imaginative, with vivid images.

  - name: a persona lasts through follow-up questions
    turns:
      - user: My computer shows an error and crashes when it starts.
        model:
          - transfer: technical
          - 1. Start it in safe mode. 2. Tell me the exact error.
        expect: &still_the_engineer
          topic: technical
          prompt: *engineer
      - user: The error says that a driver is missing.
        model:
          - transfer: technical
          - 1. Open the device manager. 2. Install the driver again.
        expect: *still_the_engineer
      - user: And then?
        model:
          - No other persona fits.  # the router chooses nothing, so the topic goes on
          - 1. Restart. 2. Check that the error is gone.
        expect: *still_the_engineer
