"""What the executors of one host share. Each has a supervisor of its own, with its own connection to the hub."""

from __future__ import annotations

import asyncio

from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._worker.frameworks.base import Unfit
from tpu_nb._worker.supervisor.bucket import probe
from tpu_nb._worker.supervisor.environment import Environment, InstallError
from tpu_nb._worker.supervisor.forks import Forks
from tpu_nb._worker.supervisor.output import Log
from tpu_nb._worker.supervisor.supervisor import Shared, Supervisor
from tpu_nb._worker.supervisor.transfers import Transfers
from tpu_nb._worker.tasks import spawn


class Host:
    def __init__(self, config: WorkerConfig, number: int, log: Log) -> None:
        self.number = number
        self._config, self._log = config, log
        self._environment = environment = Environment(config, number)
        self._forks = Forks(config, environment)
        self._codes: list[int] = []  # the supervisors', the first first
        transfers = Transfers(environment.workdir, environment.start)
        shared = Shared(number, log, environment, self._forks, transfers, self.leave)
        self.supervisors = [Supervisor(config, shared, rank) for rank in range(config.ranks_per_host)]
        for supervisor in self.supervisors:
            supervisor.exit_code.add_done_callback(lambda code: self._codes.append(code.result()))
        log.on_loss = lambda text: self.supervisors[0].tell({"type": "notice", "text": text})
        spawn(self._install())

    async def exit_code(self) -> int:
        """Once all have left, since one may still be writing a checkpoint."""
        await asyncio.gather(*(supervisor.exit_code for supervisor in self.supervisors))
        return next(filter(None, self._codes), 0)

    def terminate(self) -> None:
        for supervisor in self.supervisors:
            supervisor.terminate()

    def crash(self, how: str) -> None:
        for supervisor in self.supervisors:
            supervisor.crash(how)

    def leave(self, code: int) -> None:
        for supervisor in self.supervisors:
            supervisor.leave(code)

    async def _install(self) -> None:
        bucket, storage, first = self._config.bucket, self._config.storage, self.supervisors[0]
        try:
            if bucket and storage and self.number == 0 and (warning := await asyncio.to_thread(probe, bucket, storage)):
                self._log.write("stderr", [warning])
            await self._environment.prepare(self._log, lambda text: first.tell({"type": "note", "text": text}))
            for supervisor in self.supervisors:
                supervisor.listen_to_reports()
            self._forks.start_server(first.variables(0, []))
        except (InstallError, Unfit, OSError) as error:
            first.tell({"type": "failed", "text": str(error)})
        else:
            for supervisor in self.supervisors:
                supervisor.tell({"type": "installed"})
