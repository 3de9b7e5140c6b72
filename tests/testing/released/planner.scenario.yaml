agent: shop.py:planner
turns:
  - user: Make a pot.
    expect: {plan: [{title: Boil, status: completed}]}
