agent: orders.agent
actions: orders_actions.yaml
state: {customer_name: Ada}
turns:
  - user: Where is A-1001?
    expect: {state: {status: packing}}
  - user: Cancel it.
    confirm: true
    expect: {topic: cancelled}
