import pytest

pytest.importorskip("pytest_lsp", reason="needs the language server's test client: install teenyc[dev]")

import pytest_asyncio
import pytest_lsp
from lsprotocol import types
from pytest_lsp import ClientServerConfig, LanguageClient, client_capabilities, make_test_lsp_client

from tests.tools.command import COMMAND
from tests.tools.lsp.editor import File


def make_client():
    """pytest-lsp's own keeps diagnostics without the version that they are for."""
    client = make_test_lsp_client()
    client.published = {}
    features = client.protocol.fm.features
    features[types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS] = lambda params: client.published.update(
        {params.uri: params}
    )
    features[types.WORKSPACE_INLAY_HINT_REFRESH] = features[types.CLIENT_REGISTER_CAPABILITY] = (
        lambda params: None
    )
    return client


@pytest_lsp.fixture(config=ClientServerConfig([*COMMAND, "lsp"], make_client), scope="session")
async def client(lsp_client: LanguageClient):
    """One server for all the tests. The client warns, and so fails a test, if the server breaks the protocol."""
    capabilities = client_capabilities("visual-studio-code")
    await lsp_client.initialize_session(types.InitializeParams(capabilities))
    yield
    await lsp_client.shutdown_session()


@pytest_asyncio.fixture(loop_scope="session")
async def edit(client, tmp_path):
    """`edit(text, name)` opens a file that has never been saved."""
    files = []

    def open_file(text, name="kernel.rs"):
        files.append(File(client, tmp_path / name, text))
        return files[-1]

    yield open_file
    for file in files:
        file.close()
    assert not client.messages
