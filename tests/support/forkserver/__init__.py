"""Starts Python by forking a server that has imported torch already, which saves each process two to three seconds.

The result is a process of its own, with its own arguments, environment, pipes and exit status. `stepwatch run` and
`stepwatch replay` start their script in the same way. Wherever a fork could differ from a new Python, one is started.
"""
