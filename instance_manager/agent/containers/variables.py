"""Choosing a container's variables from the job's and the image's."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Final

from instance_manager.agent.containers.mounts import is_within
from instance_manager.agent.runtime.shares import JAX_FRACTION, NEWER_JAX_FRACTION
from instance_manager.common.errors import InvalidInput
from instance_manager.common.workloads.variables import OWN_VARIABLES, listing, users_variables

_STANDARD_PATH: Final = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What gim sets only for want of a better value.
_DEFAULTS: Final = frozenset({"HOME", "LANG", "LOGNAME", "PATH", "PYTHONUNBUFFERED", "USER"})
# These describe the software or the shell of the submitter's machine, whatever their values.
_OF_THE_HOST: Final = re.compile(
    r"(MAN|INFO|C|LIBRARY_|CLASS|PKG_CONFIG_|CMAKE_PREFIX_|C_INCLUDE_|CPLUS_INCLUDE_)?PATH"
    r"|PYTHON(PATH|HOME|STARTUP|USERBASE)|VIRTUAL_ENV.*|PERL5LIB|CUDA_(HOME|PATH|ROOT)"
    r"|(LD|_?CONDA|_CE|MAMBA|PYENV|_*LMOD|LC|XDG)_.*|MODULE.*|LOADEDMODULES"
    r"|(APPTAINER|SINGULARITY).*|CC|CXX|(C|CXX|CPP|LD)FLAGS|TMPDIR|TMP|TEMP"
    r"|SHELL|SHLVL|BASH_ENV|ENV|PS1|PROMPT_COMMAND|OLDPWD|_"
)
# Apptainer sets variables through a shell script. One name that a shell refuses loses them all.
_SETTABLE: Final = re.compile(r"(?!(E?UID|GID|PWD)\Z)[A-Za-z_][A-Za-z0-9_]*")
_ALWAYS_SEEN: Final = ("/dev", "/proc", "/sys")


def container_variables(
    job: Mapping[str, str], named: Collection[str], image: Mapping[str, str], seen: Collection[str]
) -> dict[str, str]:
    """The image's variables override what the job only inherited, and give way to what gim set
    for it and to those that the user `named`. `seen` lists the paths that are mounted."""
    for name in named:
        if not _SETTABLE.fullmatch(name):
            raise InvalidInput(
                f"Apptainer cannot set the variable {name[:200]!r}; start the command with "
                "`env NAME=VALUE` instead"
            )
    gims = job.keys() - users_variables(job).keys() - _DEFAULTS | {OWN_VARIABLES}
    firm = {name: value for name, value in job.items() if name in named or name in gims}
    if JAX_FRACTION in gims and NEWER_JAX_FRACTION in image:  # JAX would refuse both.
        firm[NEWER_JAX_FRACTION] = fraction = firm.pop(JAX_FRACTION)
        firm[OWN_VARIABLES] += f" {listing([(NEWER_JAX_FRACTION, fraction)])}"
        job = {name: value for name, value in job.items() if name != JAX_FRACTION}
    weak = {
        name: value
        for name, value in job.items()
        if name == "HOME" or not (_OF_THE_HOST.fullmatch(name) or _is_out_of_sight(value, seen))
    }
    # The submitter's locale is seldom installed in an image.
    variables = {**weak, "LANG": "C.UTF-8", "PATH": _STANDARD_PATH, **image, **firm}
    return {name: value for name, value in variables.items() if _SETTABLE.fullmatch(name)}


def _is_out_of_sight(value: str, seen: Collection[str]) -> bool:
    """Whether this is a path of the node that the container lacks, as JAVA_HOME or SSL_CERT_FILE
    would be. Only the first step is looked up, as the rest may be on a hung network disk."""
    top = re.match(r"/[\w.-]+", value, re.ASCII)
    return bool(top and os.path.lexists(top[0]) and not is_within(value, *seen, *_ALWAYS_SEEN))
