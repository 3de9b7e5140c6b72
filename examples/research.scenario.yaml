# The loop of research.py. The searcher and the critic take their replies from `model` too.
agent: research.py:analyst

scenarios:
  - name: a gap leads to a second round
    turns:
      - user: Would a heat pump suit an old house? Look into noise and cost, and go ahead.
        model:
          - {call: research, with: {topic: Heat pumps, questions: ["How loud?", "What cost?"]}}
          - About as loud as a fridge.
          - More to buy than a boiler, and less to run.
          - '{"questions": ["Do old radiators work?"]}'
          - They work if they are large enough.
          - '{"questions": []}'
          - It would, if the radiators are large enough.
        expect:
          calls: research
          state: {open_questions: []}

  - name: a critic that is never content gets three rounds
    turns:
      - user: What will houses cost in 2060? Go ahead.
        model:
          - {call: research, with: {topic: House prices, questions: ["In 2060?"]}}
          - &unknown Nobody knows.
          - &again '{"questions": ["In 2060?"]}'
          - *unknown
          - *again
          - *unknown
          - *again
          - I found no forecast for 2060.
        expect:
          calls: research
          reply: {rubric: It gives no price as a fact.}
