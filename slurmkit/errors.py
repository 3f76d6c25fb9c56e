UNFINISHED = 75  # EX_TEMPFAIL, the exit status of work that has not failed, and is to go on later


class SlurmkitError(Exception):
    """The base of every error that slurmkit raises."""


class BadValueError(SlurmkitError, ValueError):
    """An argument, or text in one of Slurm's notations, that cannot be used."""


class SlurmCommandError(SlurmkitError):
    """One of Slurm's commands is missing or failed. The message is for people; code reads the attributes."""

    def __init__(self, message: str, *, stderr: str = "", returncode: "int | None" = None) -> None:
        super().__init__(message)
        self.stderr = stderr  # or stdout, if the command complained only there
        self.returncode = returncode  # None if the command did not start, or did not end by itself


class SlurmTimeoutError(SlurmCommandError):
    """One of Slurm's commands did not answer in time."""


class RequeueError(SlurmkitError):
    """The job cannot be requeued, or would get no further if it were."""


class MissingPackageError(SlurmkitError, ModuleNotFoundError):
    """A package that slurmkit depends on is not installed, as after `pip install --no-deps`."""

    @classmethod
    def of(cls, error: ModuleNotFoundError) -> "MissingPackageError":
        package = (error.name or "").partition(".")[0]
        fix = "install slurmkit-hpc with its dependencies, as with `pip install .` in its checkout"
        return cls(f"this part of slurmkit needs the package {package}; {fix}", name=error.name)
