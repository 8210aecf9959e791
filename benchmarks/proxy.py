"""A way to the API server that counts what it carries, and can delay it."""

import asyncio
import contextlib
import itertools
import json
import logging
import threading
from pathlib import Path
from urllib.parse import urlsplit


class Proxy:
    """`sent` and `received` list the sizes of what has crossed, as the client sees it."""

    def __init__(self, bed, folder, delay=0):
        self.sent, self.received, self._delay = [], [], delay
        config = json.loads(Path(bed.kubeconfig).read_text())
        cluster = config["clusters"][0]["cluster"]
        self._port, self._loop, self._order = (
            urlsplit(cluster["server"]).port,
            asyncio.new_event_loop(),
            itertools.count(),
        )
        logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # held data often finds its connection closed
        server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1"))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        cluster["server"] = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self.kubeconfig = folder / "proxy.kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))

    async def _serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._carry(reader, far_writer, self.sent), self._carry(far_reader, writer, self.received))

    async def _carry(self, reader, writer, sizes):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                sizes.append(len(data))
                self._loop.call_at(self._loop.time() + self._delay / 2 + 1e-9 * next(self._order), writer.write, data)
        self._loop.call_later(self._delay + 0.01, writer.close)
