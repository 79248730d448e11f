"""A browser's handle on JupyterLab."""

from playwright.sync_api import expect

from .jupyter import TOKEN


class Window:
    """JupyterLab in a browser tab."""

    def __init__(self, page, jupyter):
        self.page = page
        self.sidebar, self.status = page.locator("#vramscope"), page.locator("#vramscope-status")
        page.goto(f"{jupyter.url}lab?token={TOKEN}")
        self.ready()

    def ready(self):
        self.page.wait_for_function("window.jupyterapp?.commands.hasCommand('vramscope:reclaim')", timeout=90_000)

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, given]) => { await jupyterapp.commands.execute(name, given) }", [name, arguments]
        )

    def open(self, name):
        self.command("docmanager:open", path=name)
        self.wait_for_kernel()

    def wait_for_kernel(self):
        kernel = "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'", timeout=90_000)
        self.page.evaluate(f"{kernel}.requestKernelInfo()")

    def cell(self, index):
        return self.page.locator(".jp-NotebookPanel:visible .jp-CodeCell").nth(index)

    def run(self, *indexes):
        for index in indexes:
            self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
            self.command("notebook:run-cell")
            expect(self.cell(index).locator(".jp-InputPrompt")).not_to_contain_text("*")

    def console(self, code):
        """Open a new console, and run that in it."""
        self.command("console:create", kernelPreference={"name": "python3"})
        self.wait_for_kernel()
        self.page.evaluate("code => jupyterapp.shell.currentWidget.console.inject(code)", code)
