import pytest
from support.job_service import ScriptedService


@pytest.fixture
def start_service(tmp_path):
    services = []

    def start(*flags, **variables):
        services.append(ScriptedService(tmp_path, *flags, **variables))
        return services[-1]

    yield start
    for service in services:
        service.close()


@pytest.fixture
def service(start_service):
    return start_service()
