# Typed dependencies and a typed answer, in library.py.
agent: library.py:librarian
deps: library.py:sample_visit

scenarios:
  - name: a book is renewed
    turns:
      - user: Can I keep Emma for longer?
        model:
          - call: list_loans
          - '{"reply": "Yes, Ada.", "action": "renew", "title": "Emma"}'
        expect:
          calls: list_loans
          prompt: {contains: The reader is Ada.}
          reply: {matches: '"action":\s*"renew"'}

  - name: a third renewal is turned down, whatever the model says first
    turns:
      - user: Please renew Ulysses.
        model:
          - '{"reply": "Done.", "action": "renew", "title": "Ulysses"}'
          - '{"reply": "Sorry, it has to come back.", "action": "none", "title": null}'
        expect:
          reply: {matches: '"action":\s*"none"'}
