"""What the sidecars of one process have in common."""

from kvroute_protocols.bus import Bus
from kvroute_worker.settings.worker import WorkerSettings
from kvroute_worker.sidecar.intake import Intake
from kvroute_worker.sidecar.shares import Shares
from kvroute_worker.sidecar.standby import OtherSidecars
from kvroute_worker.sidecar.tokenizers import Tokenizers

# Just inside the heartbeat's interval, so that each heartbeat has a fresh load.
_POLL_SHARE = 0.8
# Many engines are each polled less often. The longest period keeps their connections open, and their
# readings as fresh as routers take them to be.
MAX_POLLS_PER_S, MAX_POLL_PERIOD_S = 150, 1.6


class Common:
    """The parts that serve every engine of the process. Bad settings raise UserError."""

    def __init__(self, settings: WorkerSettings, namespace: str, bus: Bus) -> None:
        self.settings, self.bus = settings, bus
        # How often the process looks at the other sidecars, and at each of a few engines.
        self.interval_s = _POLL_SHARE * settings.heartbeat_interval_s
        self.num_engines = 0
        self.tokenizers = Tokenizers(settings.model, settings.chat_template)
        self.others = OtherSidecars(bus, namespace, settings.heartbeat_interval_s)
        sources = [*settings.engine_discovery, *settings.prefill_discovery]
        self.shares = Shares(bus, namespace, self.others.own_id, sources, self.interval_s)
        self.intake = Intake()

    @property
    def poll_period_s(self) -> float:
        return max(self.interval_s, min(self.num_engines / MAX_POLLS_PER_S, MAX_POLL_PERIOD_S))

    async def start(self) -> None:
        await self.others.start()
        await self.shares.start()

    async def close(self) -> None:
        self.tokenizers.close()
        self.intake.close()
        await self.shares.close()
        await self.others.close()
