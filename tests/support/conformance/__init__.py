"""Runs an op for each feature of the signature language in each framework, under transforms and their pairs.

features.py has the ops' references, and each `*_targets.py` has a framework's transforms. cells.py judges one
feature under one chain of transforms. record.py keeps the verdicts, and page.py shows them in the manual.
"""
