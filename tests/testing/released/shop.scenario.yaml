agent: shop.py
state: {customer: Ada, "temp:pin": "4242"}
mocks:
  tier: {returns: silver}
turns:
  - user: How much is sencha?
    expect:
      calls: [tier, {name: price, with: {tea: sencha}}]
      reply: {contains: "5", rubric: It names a price.}
  - user: An invoice, please.
    state: {customer: Ada L.}
    expect: {topic: billing}
