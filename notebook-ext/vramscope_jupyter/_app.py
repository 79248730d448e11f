"""The extension's life cycle and its settings."""

from __future__ import annotations

from jupyter_server.extension.application import ExtensionApp
from tornado.ioloop import IOLoop
from traitlets import Bool

from ._child import Child
from ._handlers import ApiHandler, PageHandler, StreamHandler
from ._kernels import probe_new_kernels
from ._sessions import follow_names

_SETTINGS = "vramscope:plugin"


class Vramscope(ExtensionApp):
    name = "vramscope"

    auto_probe = Bool(
        True, help="Load the probe into new Python kernels, unless the user's settings turn this off."
    ).tag(config=True)

    def initialize_settings(self) -> None:
        assert self.serverapp is not None
        self.child = Child(self.serverapp.log)
        IOLoop.current().add_callback(self.child.start)
        probe_new_kernels(self.serverapp.kernel_manager, self.wants_probes)
        follow_names(self.serverapp.session_manager, self.child.name_kernels)

    def initialize_handlers(self) -> None:
        child = {"child": self.child}
        self.handlers += [
            ("/vramscope/(api/v1/stream)", StreamHandler, child),
            ("/vramscope/(api/.*|metrics)", ApiHandler, child),
            ("/vramscope(/.*|)", PageHandler, child),
        ]

    async def stop_extension(self) -> None:
        await self.child.stop()

    def wants_probes(self) -> bool:
        """Asked at each kernel's start, so a change in Jupyter's settings editor needs no restart of Jupyter."""
        assert self.serverapp is not None
        lab = next(iter(self.serverapp.extension_manager.extension_apps.get("jupyterlab", ())), None)
        if lab is None or not self.auto_probe:
            return self.auto_probe
        from jupyterlab_server.settings_utils import get_settings

        try:
            places = (lab.app_settings_dir, lab.schemas_dir, lab.user_settings_dir)
            found, _ = get_settings(*places, _SETTINGS, None, lab.extra_labextensions_path + lab.labextensions_path)
            return bool(found["settings"].get("autoProbe", found["schema"]["properties"]["autoProbe"]["default"]))
        except Exception as error:
            self.log.warning(
                "This kernel gets no probe, because vramscope's settings cannot be read. Fix them: %s", error
            )
            return False
