"""Runs a simulation on a local Dask cluster, kills a worker part-way, and prints the estimates as JSON."""

import json
import os
import signal
import threading
import time

import jax
from distributed import Client, LocalCluster

import censjax as cj


def slow_mean(sample):
    jax.debug.callback(lambda _: time.sleep(0.02), sample)
    return sample.mean()


def run(**options):
    runs = cj.monte_carlo(
        lambda key: jax.random.normal(key, (9,)), {"mean": slow_mean}, truth={"mu": 0}, reps=120, **options
    )
    return runs.estimates()["mean"].tolist()


def kill_a_busy_worker(client, killed):
    for _ in range(3000):
        if finished := client.get_task_stream():
            killed.append(client.run(os.getpid, workers=[finished[0]["worker"]]).popitem()[1])
            os.kill(killed[0], signal.SIGKILL)
            return
        time.sleep(0.02)


if __name__ == "__main__":
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        killed = []
        client.get_task_stream()
        threading.Thread(target=kill_a_busy_worker, args=(client, killed), daemon=True).start()
        spread = run(chunk=4, executor=client.get_executor(), progress=False)
        print(json.dumps({"killed": len(killed), "cluster": spread, "serial": run(progress=False)}))
