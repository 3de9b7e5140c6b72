"""The workloads, rules and clients of bill.py."""
