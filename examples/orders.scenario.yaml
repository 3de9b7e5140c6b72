# Mocks, a guard and a confirmation, in orders.agent.
#   cuecard test examples/orders.scenario.yaml --coverage
agent: orders.agent
state:
  customer_name: Ada
mocks:
  find_order:
    returns: {order_id: A-1001, status: packing, total: 42.5}
  cancel_order:
    returns: {refund: 42.5}

scenarios:
  - name: a small order is cancelled once the customer confirms
    turns:
      - &look_up
        user: Where is order A-1001?
        model:
          - transfer: orders
          - {call: find, with: {order_id: A-1001}}
          - Order A-1001 is being packed.
        expect:
          calls: {name: find_order, with: {order_id: A-1001}}
          state: {status: packing}
          prompt: {contains: The customer is Ada}
      - user: Please cancel it.
        confirm: true
        model:
          - transfer: orders
          - call: cancel
          - It is cancelled, and $42.5 goes back to your card.
        expect:
          topic: cancelled
          calls: {name: cancel_order, with: {order_id: A-1001}}
          state: {status: cancelled, refund: 42.5}

  - name: nothing is cancelled if the customer says no
    turns:
      - *look_up
      - user: Please cancel it.
        confirm: false
        model:
          - transfer: orders
          - call: cancel
          - All right, the order stands.
        expect:
          not_called: cancel_order
          state: {status: packing}

  - name: only a person cancels a large order
    mocks:
      find_order:
        returns: {order_id: A-1001, status: packing, total: 640}
    turns:
      - *look_up
      - user: Please cancel it.
        model:
          - transfer: orders
          - transfer: person
          - call: hand_over
        expect:
          not_called: cancel_order
          handover: true
          prompt: {topic: orders, contains: Only a person can cancel, withholds: cancel}
