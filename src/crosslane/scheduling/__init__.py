"""Queues, the cost model and the router: pure policy, with no threads and the clock passed in."""

from crosslane.scheduling.contention import Contention
from crosslane.scheduling.cost import Cost, Profile, Shape
from crosslane.scheduling.scheduler import Scheduler
from crosslane.scheduling.work import Plan, Request, Run, Stage, Station

__all__ = [
    "Contention",
    "Cost",
    "Plan",
    "Profile",
    "Request",
    "Run",
    "Scheduler",
    "Shape",
    "Stage",
    "Station",
]
