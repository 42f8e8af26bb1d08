"""A framework on the unmodified pymesos client, which prints each event that it gets.

`scheduler MASTER TOKEN` runs two command tasks, and then one task on this file as a custom executor. It sends that
executor a message, and kills the task when the reply arrives.
"""

import shlex
import sys

import pymesos

RESOURCES = [
    {"name": "cpus", "type": "SCALAR", "scalar": {"value": 0.1}},
    {"name": "mem", "type": "SCALAR", "scalar": {"value": 128}},
]
EXECUTOR_ID = {"value": "reverser"}
TERMINAL_STATES = {"TASK_FINISHED", "TASK_FAILED", "TASK_KILLED", "TASK_ERROR", "TASK_LOST"}


class Scheduler(pymesos.Scheduler):
    """Runs one task at a time, so that the order of its output is fixed."""

    def __init__(self) -> None:
        command = {"value": shlex.join(["exec", sys.executable, __file__, "executor"])}
        executor = {"executor_id": EXECUTOR_ID, "command": command, "resources": RESOURCES}
        self.pending_tasks = [
            {"name": "succeeds", "command": {"value": "true"}},
            {"name": "fails", "command": {"value": "exit 7"}},
            {"name": "custom", "executor": executor, "data": pymesos.encode_data(b"flint")},
        ]
        self.is_idle = True

    def resourceOffers(self, driver: pymesos.MesosSchedulerDriver, offers: list[dict]) -> None:
        for offer in offers:
            tasks = []
            if self.is_idle and self.pending_tasks:
                task = self.pending_tasks[0]
                task.update(task_id={"value": task["name"]}, agent_id=offer["agent_id"], resources=RESOURCES)
                tasks.append(task)
                self.is_idle = False
            driver.launchTasks(offer["id"], tasks, {"refuse_seconds": 0.1})

    def statusUpdate(self, driver: pymesos.MesosSchedulerDriver, status: dict) -> None:
        print(status["task_id"]["value"], status["state"])
        if "data" in status:
            driver.sendFrameworkMessage(EXECUTOR_ID, status["agent_id"], status["data"])
        if status["state"] in TERMINAL_STATES:
            self.pending_tasks.pop(0)
            self.is_idle = True
        if not self.pending_tasks:
            driver.stop()

    def frameworkMessage(self, driver: pymesos.MesosSchedulerDriver, _executor: dict, _agent: dict, data: str) -> None:
        print("message", pymesos.decode_data(data).decode())
        driver.killTask({"value": "custom"})


class Executor(pymesos.Executor):
    """Returns a task's data in its first update, and answers each message with its reverse."""

    def launchTask(self, driver: pymesos.MesosExecutorDriver, task: dict) -> None:
        driver.sendStatusUpdate({"task_id": task["task_id"], "state": "TASK_RUNNING", "data": task["data"]})

    def frameworkMessage(self, driver: pymesos.MesosExecutorDriver, data: str) -> None:
        driver.sendFrameworkMessage(pymesos.encode_data(pymesos.decode_data(data)[::-1]))

    def killTask(self, driver: pymesos.MesosExecutorDriver, task_id: dict) -> None:
        driver.sendStatusUpdate({"task_id": task_id, "state": "TASK_KILLED"})


if sys.argv[1] == "executor":
    pymesos.MesosExecutorDriver(Executor()).run()
else:
    framework_info = {"user": "", "name": "pymesos"}
    pymesos.MesosSchedulerDriver(Scheduler(), framework_info, sys.argv[2], principal="any", secret=sys.argv[3]).run()
