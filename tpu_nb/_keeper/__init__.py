"""Runs jobs and keeps their records where there is no Kubernetes: on the local cluster, and on plain machines.

It is sent to machines that have only Python 3.10, so it needs no more than that Python's standard library. For the
same reason it deals in plain records, which `_backends/folders.py` turns into the notebook's own.

    store, registry, keeper      a folder for each job, what a notebook does with them, and the process that runs one
    agent, survey, chips         what a notebook asks of a machine
    crew, follower, seat         a job on several machines: host 0's keeper, the others', and each one's own host
    pythons, volumes             what a host needs before it starts
    idle                         the start-up script by which a TPU VM deletes itself
"""
