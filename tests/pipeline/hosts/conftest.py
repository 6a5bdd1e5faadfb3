from importlib import import_module

import pytest

# A new host is one more line here: its driver, and the framework that it needs.
HOSTS = {
    "runner": ("on_runner.OnRunner", "pipeline"),
    "adk": ("on_adk.OnAdk", "google.adk"),
    "langchain": ("on_langchain.OnLangChain", "langchain"),
    "langchain-sync": ("on_langchain.OnLangChainSync", "langchain"),
    "genai": ("on_genai.OnGenai", "google.genai"),
    "genai-sync": ("on_genai.OnGenaiSync", "google.genai"),
}


@pytest.fixture(params=HOSTS)
def host(request):
    """Each host's driver in turn. See `script.Host`."""
    driver, framework = HOSTS[request.param]
    pytest.importorskip(framework)
    module, name = driver.split(".")
    return getattr(import_module(f"tests.pipeline.hosts.{module}"), name)
