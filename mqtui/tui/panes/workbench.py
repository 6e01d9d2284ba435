"""The main screen's layout: the tree, and the panes that share the rest."""

from collections.abc import Mapping

from textual import events, on
from textual.app import ComposeResult
from textual.containers import Container
from textual.content import Content
from textual.widget import Widget

from mqtui.jobs.queue import JobQueue
from mqtui.plan.plan import Plan
from mqtui.tui import looks
from mqtui.tui.panes.jobs import JobPane
from mqtui.tui.panes.layer_map import LayerMap
from mqtui.tui.panes.module_tree import ModuleTree
from mqtui.tui.panes.plan import Details, GroupList, PresetView, ProblemList
from mqtui.tui.state.draft import Draft, shown_problems
from mqtui.tui.state.measures import ModuleMetric
from mqtui.tui.state.outline import Branch
from mqtui.tui.widgets.controls import Listing

WIDE_COLUMNS = 120
TALL_ROWS = 36
TABS = ("groups", "layers", "details", "problems", "preset", "jobs")
_TREE_COLUMNS = 92
_SIDE_COLUMNS = 44, 68
_MOST_MAP_ROWS = 14


class Workbench(Container):
    """The tabs lie below the tree, or from 120 columns beside it. With height too, Groups and Layers
    leave the tabs and are always in view. A pane is brought up to date only while it shows.

    Below the tree a job's result would not fit, so there Jobs takes the tree's rows too.
    """

    def __init__(self, draft: Draft, queue: JobQueue) -> None:
        super().__init__()
        self._draft, plan = draft, draft.plan
        self.modules = ModuleTree(plan, "¹Modules")
        self.groups, self.layers_map = GroupList(plan), LayerMap(plan)
        self.details, self.preset = Details(id="details"), PresetView(id="preset")
        self.problems, self.jobs = ProblemList(), JobPane(queue)
        self._plan, self._queue = plan, queue
        self._measures: Mapping[str, ModuleMetric] = {}
        self._tab, self._pinned = "groups", tuple[str, ...]()
        self._is_cramped = False

    @property
    def _panes(self) -> dict[str, Widget]:
        """In the order that fills the grid."""
        panes = (self.groups, self.details, self.problems, self.preset, self.jobs, self.layers_map)
        return {str(pane.id): pane for pane in panes}

    @property
    def branch(self) -> Branch | None:
        return self.layers_map.branch if self.layers_map.has_focus else self.modules.branch

    def compose(self) -> ComposeResult:
        for pane in (self.modules, *self._panes.values()):
            pane.display = pane.id in ("modules", self._tab)
            yield pane.add_class("pane")

    def on_resize(self) -> None:
        wide = self.app.size.width >= WIDE_COLUMNS
        roomy = wide and self.app.size.height >= TALL_ROWS
        self.set_class(wide and not roomy, "-wide").set_class(roomy, "-roomy")
        least, most = _SIDE_COLUMNS
        side = max(least, min(self.app.size.width - _TREE_COLUMNS, most))
        self.styles.grid_columns = f"1fr {side}" if wide else None
        self._is_cramped = wide and not roomy and side < 64
        self._pinned = ("groups", "layers") if roomy else ()
        focused = next((name for name, pane in self._panes.items() if pane.has_focus_within), self._tab)
        self._arrange("details" if focused in self._pinned else focused)

    def show(self, plan: Plan, measures: Mapping[str, ModuleMetric]) -> None:
        self._plan, self._measures = plan, measures
        self.modules.show(plan, measures)
        self._update()

    def bring_up(self, tab: str, focus: bool = True) -> None:
        self.screen.minimize()
        if tab in self._panes and tab not in self._pinned:
            self._arrange(tab)
        elif not self.modules.display:
            self._arrange("groups")
        if focus:
            pane = self._panes.get(tab, self.modules)
            self.screen.set_focus(pane.query_one(Listing) if pane is self.jobs else pane)

    def step_tab(self, step: int) -> None:
        tabs = [tab for tab in TABS if tab not in self._pinned]
        tab = tabs[(tabs.index(self._tab) + step) % len(tabs)]
        self.bring_up(tab, focus=tab == "jobs" or not self.modules.has_focus)

    def zoom(self) -> None:
        if self.screen.maximized:
            self.screen.minimize()
        elif pane := next((child for child in self.children if child.has_focus_within), None):
            self.screen.maximize(pane, container=False)

    @on(events.DescendantFocus)
    @on(ModuleTree.NodeHighlighted)
    @on(LayerMap.Moved)
    def show_details(self) -> None:
        if self.details.display:
            self.details.show(self._plan, self.branch, self._measures)

    def _arrange(self, tab: str) -> None:
        self._tab = tab
        self.modules.display = tab != "jobs" or self.app.size.width >= WIDE_COLUMNS
        self.set_class(not self.modules.display, "-one-pane")
        for name, pane in self._panes.items():
            pane.display = name in (tab, *self._pinned)
        self._update()

    def _update(self) -> None:
        for pane in (self.groups, self.problems):
            if pane.display:
                pane.show(self._plan)
        if self.preset.display:
            self.preset.show(self._draft.as_saved(self._plan.preset))
        if self.layers_map.display:
            self.layers_map.show(self._plan, self._measures)
            map_rows = min(len(self.layers_map.grid.rows), _MOST_MAP_ROWS) + 3
            self.styles.grid_rows = f"9 1fr {map_rows}" if self._pinned else None
        else:
            self.styles.grid_rows = None
        self.show_details()
        self.show_jobs()

    def show_jobs(self) -> None:
        """The titles are drawn too, since that of Jobs tells the progress."""
        if self.jobs.display:
            self.jobs.show()
        for name in self._pinned:
            self._panes[name].border_title = self._title(name, True)
        tabs = TABS if self.modules.display else ("modules", *TABS)
        titles = (self._title(tab, tab == self._tab) for tab in tabs if tab not in self._pinned)
        self._panes[self._tab].border_title = Content(" ").join(titles)

    def _title(self, tab: str, is_current: bool) -> Content:
        """A tab's title, with its key as a superscript and a count of any problems or jobs."""
        key = "¹²³⁴⁵⁶⁷"[("modules", *TABS).index(tab)]
        name = tab.capitalize()[: 3 if self._is_cramped and not is_current else None]
        title = looks.tab_title(tab, key + name, is_current)
        serious = [problem for problem in shown_problems(self._plan) if problem.severity != "note"]
        if tab == "problems" and serious:
            title += looks.plain(f" {len(serious)}", f"bold $text-{serious[0].severity}")
        if tab == "jobs" and self._queue.active:
            bars = [bar for bar in self._queue.active[0].progress.values() if bar.step]
            step = f" {'' if self._is_cramped else 'step '}{bars[-1].step}/{bars[-1].steps}" if bars else ""
            title += looks.plain(f" {'●' * min(len(self._queue.active), 3)}{step}", "bold $text-primary")
        return title
