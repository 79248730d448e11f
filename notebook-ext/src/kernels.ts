// Which notebook or console the user is working in, and what each running kernel is called.

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { ISessionContext } from "@jupyterlab/apputils";
import type { Session } from "@jupyterlab/services";
import type { Widget } from "@lumino/widgets";

import type { LabState } from "./page";

/** A notebook, a console, or whatever else another extension gives a kernel. */
type KernelWidget = Widget & { sessionContext: ISessionContext };

function hasKernel(widget: Widget | null): widget is KernelWidget {
  return widget !== null && "sessionContext" in widget && !widget.isDisposed;
}

function kernelOf(widget: KernelWidget): string | null {
  return widget.sessionContext.session?.kernel?.id ?? null;
}

/** A console's path is made up, so it goes by its tab. */
function nameOf(widget: KernelWidget): string {
  return widget.sessionContext.type === "console" ? widget.title.label : widget.sessionContext.path;
}

export class Kernels {
  onChange: () => void = () => undefined;
  /** Latest first. A terminal or an editor has no kernel, so beside one of those the first still counts. */
  private visited: KernelWidget[] = [];

  constructor(private readonly app: JupyterFrontEnd) {
    app.shell.currentChanged?.connect(this.visit);
    app.serviceManager.sessions.runningChanged.connect(this.changed);
    void app.restored.then(this.visit);
  }

  get active(): KernelWidget | undefined {
    return this.visited.find(hasKernel) ?? this.widgets().find((widget) => widget.isVisible);
  }

  state(): Pick<LabState, "notebooks" | "active"> {
    const active = this.active;
    const name = (session: Session.IModel): string => {
      const widget = this.widgets().find((one) => one.sessionContext.session?.id === session.id);
      return session.type === "console" ? (widget?.title.label ?? session.name) : session.path;
    };
    return {
      notebooks: [...this.sessions()].map(([kernel, session]) => ({ kernel, name: name(session) })),
      active: active ? { kernel: kernelOf(active), name: nameOf(active) } : null,
    };
  }

  open(kernel: string): void {
    const session = this.sessions().get(kernel);
    void this.app.commands.execute(session?.type === "console" ? "console:open" : "docmanager:open", { path: session?.path });
  }

  /** By kernel id. A kernel that a notebook shares with a console goes by the notebook. */
  private sessions(): Map<string, Session.IModel> {
    const found = new Map<string, Session.IModel>();
    for (const session of this.app.serviceManager.sessions.running()) {
      if (session.kernel && !(session.type === "console" && found.has(session.kernel.id))) {
        found.set(session.kernel.id, session);
      }
    }
    return found;
  }

  private widgets(): KernelWidget[] {
    return [...this.app.shell.widgets("main")].filter(hasKernel);
  }

  private readonly changed = (): void => {
    this.onChange();
  };

  private readonly visit = (): void => {
    const current = this.app.shell.currentWidget;
    if (hasKernel(current)) {
      this.visited = [current, ...this.visited.filter((other) => other !== current && !other.isDisposed)];
    }
    for (const widget of this.widgets()) {
      // A signal ignores a slot that it has already.
      widget.sessionContext.kernelChanged.connect(this.changed);
      widget.sessionContext.propertyChanged.connect(this.changed);
      widget.title.changed.connect(this.changed);
      widget.disposed.connect(this.changed);
    }
    this.changed();
  };
}
