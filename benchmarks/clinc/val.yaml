dataset: val.csv
turns:
  - user: 'Message: "{text}" Which intent is it?'
    expect: {reply: {matches: '(?i)^\W*(intent\W*)?{intent}'}}
