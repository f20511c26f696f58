"""What an operator asks of one router holds for all of them: look-ups, cordons and the policy."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, get_args

from kvroute_protocols.codec import encode
from kvroute_protocols.messages import Message
from kvroute_protocols.peer_messages import Answer, Cordon, Cordons, PolicySwitch, Question
from kvroute_protocols.subjects import Subjects
from kvroute_router.errors import unavailable
from kvroute_router.fleet.member import Member
from kvroute_router.settings.placement import PolicyName

if TYPE_CHECKING:
    from kvroute_router.router import Router

ANSWER_TIMEOUT_S = 0.5
MAX_OPEN_QUESTIONS = 256
MAX_CORDONS = 1024
# Repeated, for routers that missed them or started later.
CORDONS_INTERVAL_S = 1.0

logger = logging.getLogger(__name__)


class Peers:
    def __init__(self, router: "Router", find: Callable[[str], bytes | None]) -> None:
        self._router = router
        self._find = find
        self._subject = Subjects(router.settings.namespace_prefix or router.namespace).operations
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[bytes]] = {}
        self._cordons: dict[int, Cordon] = {}
        self._timer: asyncio.TimerHandle | None = None
        router.membership.on_join.append(self._apply_cordon)

    async def start(self) -> None:
        await self._router.listen(self._subject, Question | Answer | Cordons | PolicySwitch, self._on_message)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    async def ask(self, request_id: str) -> bytes | None:
        """Another router's explanation, as JSON. Those without one stay silent."""
        if len(self._questions) >= MAX_OPEN_QUESTIONS:
            raise unavailable("Too many look-ups are under way. Try again shortly.", "busy")
        number = next(self._numbers)
        answer = self._questions[number] = asyncio.Future[bytes]()
        self._publish(Question(router=self._router.id, number=number, request_id=request_id))
        try:
            return await asyncio.wait_for(answer, ANSWER_TIMEOUT_S)
        except TimeoutError:
            return None
        finally:
            del self._questions[number]

    def cordon(self, worker_id: int, cordoned: bool) -> None:
        # Later than the order that it replaces, even if that came from a machine whose clock is ahead.
        after = self._cordons[worker_id].time + 0.001 if worker_id in self._cordons else 0.0
        self._merge({worker_id: Cordon(max(time.time(), after), cordoned)})
        self._repeat_cordons()

    def switch_policy(self, policy: str) -> None:
        """Said once: a router that starts later, perhaps with a new --policy, keeps its own."""
        self._set_policy(policy)
        self._publish(PolicySwitch(router=self._router.id, policy=policy))

    def _on_message(self, message: Question | Answer | Cordons | PolicySwitch) -> None:
        own_id = self._router.id
        match message:
            case Question() if message.router != own_id and (found := self._find(message.request_id)):
                self._publish(Answer(router=message.router, number=message.number, json=found))
            case Answer() if message.router == own_id:
                if (answer := self._questions.get(message.number)) and not answer.done():
                    answer.set_result(message.json)
            case Cordons():
                self._merge(message.workers)
                if self._timer is None:
                    self._repeat_cordons()
            case PolicySwitch() if message.router != own_id and message.policy in get_args(PolicyName):
                self._set_policy(message.policy)

    def _set_policy(self, policy: str) -> None:
        if policy != self._router.placer.policy_name:
            self._router.placer.set_policy(policy)
            logger.info("The policy is now %s.", policy)

    def _merge(self, cordons: dict[int, Cordon]) -> None:
        members = self._router.membership.members
        for worker_id, cordon in cordons.items():
            if worker_id not in self._cordons or cordon > self._cordons[worker_id]:
                self._cordons[worker_id] = cordon
                if worker_id in members:
                    self._apply_cordon(members[worker_id])
        if len(self._cordons) > MAX_CORDONS:
            self._cordons = dict(sorted(self._cordons.items(), key=lambda each: each[1])[-MAX_CORDONS:])

    def _apply_cordon(self, member: Member) -> None:
        cordon = self._cordons.get(member.id)
        if cordon is not None and cordon.cordoned != member.cordoned:
            self._router.membership.cordon(member, cordon.cordoned)
            logger.info("Worker %d is %s.", member.id, "cordoned" if cordon.cordoned else "released")

    def _repeat_cordons(self) -> None:
        self.close()
        self._timer = asyncio.get_running_loop().call_later(CORDONS_INTERVAL_S, self._repeat_cordons)
        self._publish(Cordons(workers=self._cordons))

    def _publish(self, message: Message) -> None:
        self._router.bus.publish(self._subject, encode(message))
