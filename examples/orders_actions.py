"""The actions of orders.agent. A function has the name of its action or of its target."""

from cuecard import ToolError

ORDERS = {
    "A-1001": {"status": "packing", "total": 42.5, "warehouse_note": "Shelf 12"},
    "A-1002": {"status": "shipped", "total": 18, "warehouse_note": "Left on Monday"},
    "A-1003": {"status": "packing", "total": 640, "warehouse_note": "Wholesale"},
}


def find_order(order_id: str) -> dict[str, object]:
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return {"order_id": order_id, **ORDERS[order_id]}


def cancel_order(order_id: str) -> dict[str, object]:
    ORDERS[order_id]["status"] = "cancelled"
    return {"refund": ORDERS[order_id]["total"]}
