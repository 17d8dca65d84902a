"""How simulated commands use their GPUs, and what heartbeats say of that."""

import math

from instance_manager.v1.readings_pb2 import AttemptReadings, Reading

# By a flag of the command: the ages between which it is busy. Without one, it always is.
BLIP = "--busy-for-a-blip"
BUSY_AGES = {
    "--idle": (0, 0),
    BLIP: (10, 12),
    "--busy-for-a-while": (10, 20),
    "--busy-later": (10, math.inf),
}
# The parts after the lead then stay busy.
LEAD_ALONE = "--lead-alone-idles"


def busy_ages(command, is_lead):
    given = (BUSY_AGES[word] for word in command if word in BUSY_AGES)
    return next(given, (0, math.inf)) if is_lead or LEAD_ALONE not in command else (0, math.inf)


def idle_seconds(process, now):
    age, (busy_from, busy_until) = now - process.began_at, process.busy_ages
    return age if age < busy_from else max(0, age - busy_until)


def readings_of(process, now):
    idle = idle_seconds(process, now)
    latest = Reading(at=now, gpu_percent=0 if idle else 90)
    return AttemptReadings(attempt_id=process.attempt_id, latest=latest, gpu_idle_seconds=idle)
