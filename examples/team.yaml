# A front desk that hands each conversation to a specialist, who then keeps it.
#   cuecard explain examples/team.yaml --graph
#   cuecard explain examples/team.yaml --topic billing
name: front_desk
description: Greets people, and takes whatever the others do not.
instruction: Find out what the customer needs, then hand over to the right colleague.
sub_agents:
  - support.md
  - name: billing
    description: Answers questions about invoices, payments and refunds.
    instruction: |
      You work in billing. Quote amounts in {currency}.
      Refunds take five working days. Never promise one sooner.
    variables:
      currency: {type: string, default: EUR}
