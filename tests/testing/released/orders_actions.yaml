# Canned outputs for orders.agent: every call to a target gives the same answer.
flow://FindOrder:
  order_id: A-1001
  status: packing
  total: 42.5
  warehouse_note: Shelf 12
flow://CancelOrder:
  refund: 42.5
