"""The module tree. Its nodes depend on the checkpoint alone, so an edit only repaints the rows in view."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from rich.style import Style
from rich.text import Text
from textual import events, on
from textual.binding import Binding
from textual.content import Content
from textual.widgets import Tree
from textual.widgets.tree import TreeNode

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.plan.entries import ModulePlan
from mqtui.plan.plan import Plan
from mqtui.preset.selectors import ROLES
from mqtui.text import one_line, ranges_text
from mqtui.tui.looks import group_label, muted, scheme_colour, size_change, total_change
from mqtui.tui.state.draft import is_blank
from mqtui.tui.state.measures import SENSITIVITY, ModuleMetric, percent
from mqtui.tui.state.outline import Branch, Share, kinds, matching, outline, shares, telling

_OPENING_ROWS = 36
_SIZE_WIDTH = 18
_SHAPE_WIDTH = 12
_SENSITIVITY_WIDTH = 6
_MOST_GROUP_WIDTH = 11
_LEAST_NAME_WIDTH = 20
_ROOMY_NAME_WIDTH = 23
_LEAST_GROUP_WIDTH = 6
_SENSITIVITY_KEY = "sens.: share of the loss at 4 bits; outermost rows add up to 100%"
_TOGGLE = Style.from_meta({"toggle": True})
Node = TreeNode[Branch]


class Columns(NamedTuple):
    """The width of each column after the name; zero hides one."""

    shape: int
    group: int
    scheme: int
    size: int
    sensitivity: int


class ModuleTree(Tree[Branch]):
    HELP = (
        "Each row: the group that decides it, stored → planned scheme and method, and size before → after. "
        "W4A16 g32 means 4-bit weights, 16-bit activations and one scale for every 32 weights. "
        "A row marked ×N stands for N layers or experts; 'one by one' lists them. After a fit (f), "
        "sens. is the row's sensitivity: its share of the loss (KL) if every matrix were in 4 bits, the "
        "embedding and the head too. The outermost rows, such as model and lm_head, add up to 100%."
    )
    BINDINGS: ClassVar = [
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
        Binding("right,l", "unfold", "Unfold", show=False, tooltip="Unfold the row"),
        Binding("left,h", "fold", "Fold", show=False, tooltip="Fold the row, or go to its parent"),
    ]

    def __init__(self, plan: Plan, heading: str) -> None:
        super().__init__("", id="modules")
        self.show_root, self.guide_depth = False, 2
        self._plan, self._query = plan, ""
        self._planted: Checkpoint | None = None
        self._columns = Columns(0, 0, 0, 0, 0)
        self._heading = heading
        self._sensitivity: ModuleMetric | None = None

    @property
    def branch(self) -> Branch | None:
        return self.cursor_node.data if self.cursor_node else None

    def show(self, plan: Plan, measures: Mapping[str, ModuleMetric]) -> None:
        self._plan, self._sensitivity = plan, measures.get(SENSITIVITY)
        self._lay_out()
        if self._planted is not plan.checkpoint:
            self._plant()
        for node in self.root.children:  # a row's cached picture is keyed by its ancestors' versions too
            node.refresh()
        self.refresh()
        self.explain()

    def filter(self, query: str) -> None:
        if query.split() != self._query.split():
            self._query = query
            self._plant()

    def reveal(self, name: str) -> None:
        """Move to a module, unfolding whatever hides it."""
        node = self.root
        while True:
            holders = [child for child in node.children if child.data and child.data.holds(name)]
            if not holders:
                break
            node = max(holders, key=lambda child: (child.data and child.data.unfolds, not child.allow_expand))
            self._fill(node)
            node.expand()
        self.call_after_refresh(self.move_cursor, node)

    @on(Tree.NodeHighlighted)
    def explain(self) -> None:
        found = telling(shares(self._plan, self.branch.module_sets)) if self.branch else []
        reasons = {self._plan.why(entry) for entry in {one.entry.choice: one.entry for one in found}.values()}
        if not self.root.children:
            self.border_subtitle = muted("nothing matches the filter")
        elif is_blank(self._plan):
            self.border_subtitle = muted(_SENSITIVITY_KEY if self._sensitivity else "")
        else:
            self.border_subtitle = muted(one_line(reasons.pop()) if len(reasons) == 1 else "")

    def on_focus(self) -> None:
        self._show_captions(focused=True)

    def on_blur(self) -> None:
        self._show_captions(focused=False)

    @on(events.Resize)
    def _lay_out(self) -> None:
        """Where the name would be cramped, the shape goes, then the group's name, then the stored scheme."""
        preset, width = self._plan.preset, self.scrollable_content_region.width - 1
        entries = {(id(entry.module.stored), entry.choice): entry for entry in self._plan.entries}.values()
        changes = (
            entry.label
            if entry.action == "keep"
            else f"{entry.module.label} → {entry.label} {entry.how}".rstrip()
            for entry in entries
        )
        scheme = max(map(len, ["BF16 → int4 + int8", *changes]))
        labels = [group_label(preset, index) for index in range(len(preset.groups))]
        labels += ["excluded"] if preset.exclude else []
        group = min(max(_LEAST_GROUP_WIDTH + 1, *map(len, labels)), _MOST_GROUP_WIDTH) if labels else 0
        sensitivity = _SENSITIVITY_WIDTH if self._sensitivity else 0

        def name_width() -> int:
            return width - sum(taken + 1 for taken in (group, scheme, _SIZE_WIDTH, sensitivity) if taken)

        if name_width() < _LEAST_NAME_WIDTH:
            group = min(group, _LEAST_GROUP_WIDTH)
        scheme = max(8, scheme + min(0, name_width() - _LEAST_NAME_WIDTH))
        shape = _SHAPE_WIDTH if name_width() - _SHAPE_WIDTH > _ROOMY_NAME_WIDTH else 0
        self._columns = Columns(shape, group, scheme, _SIZE_WIDTH, sensitivity)
        self._show_captions(self.has_focus)

    def _show_captions(self, focused: bool) -> None:
        """The columns' names stand in the border, which costs no row."""
        captions = ""
        for name, width in zip(("shape", "group", "scheme", "size", "sens."), self._columns, strict=True):
            if name == "size" and width:
                captions += " size ".rjust(width + 1, "─")
            elif width:
                captions += f" {name} "[: width + 1].ljust(width + 1, "─")
        room = self.scrollable_content_region.width - 3 - len(captions) - len(self._heading)
        rest = Content(f" {'─' * (room - 1)}{captions}".rstrip()).stylize("not bold $foreground-muted")
        line = "$primary" if focused else "$foreground 25%"
        self.border_title = Content.styled(self._heading, "bold") + rest.highlight_regex("─+", style=line)

    def _plant(self) -> None:
        """Open level by level, for as long as the rows stay few."""
        self._planted = self._plan.checkpoint
        self.clear()
        self.root.data = outline(matching(self._plan, self._query))
        self._fill(self.root)
        rows, waiting = len(self.root.children), deque(self.root.children)
        while waiting:
            node = waiting.popleft()
            branch = node.data
            if not branch or branch.is_leaf or branch.unfolds:
                continue
            if (_is_central(branch) or self._query) and rows + len(branch.children) <= _OPENING_ROWS:
                self._fill(node)
                node.expand()
                rows += len(node.children)
                waiting += node.children
        weighty = (node for node in self.root.children if node.data and _is_central(node.data))
        self.call_after_refresh(self.move_cursor, next(weighty, None) or next(iter(self.root.children), None))
        self.call_after_refresh(self.explain)

    def _fill(self, node: Node) -> None:
        if node.data and not node.children:
            for child in node.data.children:
                node.add(Text(one_line(child.title)), child, allow_expand=not child.is_leaf)

    def on_tree_node_expanded(self, event: Tree.NodeExpanded[Branch]) -> None:
        self._fill(event.node)

    def action_unfold(self) -> None:
        if (node := self.cursor_node) and node.allow_expand:
            self._fill(node)
            node.expand()

    def action_fold(self) -> None:
        if (node := self.cursor_node) and node.is_expanded:
            node.collapse()
        elif node and node.parent is not self.root:
            self.move_cursor(node.parent)

    def get_label_width(self, node: Node) -> int:
        """Rows are cut to the view, so none need be rendered just to be measured."""
        return 1

    def render_label(self, node: Node, base_style: Style, style: Style) -> Text:
        if not (branch := node.data):
            return Text()
        found = shares(self._plan, branch.module_sets)
        width = self.scrollable_content_region.width - 1
        cells = self._cells(branch, found)
        ancestor = node.parent
        while ancestor and ancestor.parent:
            width, ancestor = width - self.guide_depth, ancestor.parent

        icon = ("▼ " if node.is_expanded else "▶ ") if node.allow_expand else "  "
        minor = branch.unfolds or not branch.has_matrices
        name = Text.assemble((icon, _TOGGLE), (one_line(branch.title), "dim" if minor else ""))
        if branch.numbers and not branch.unfolds:
            name.append(f" ×{len(branch.numbers):,}", "bold")
        name.truncate(max(4, width - cells.cell_len), overflow="ellipsis", pad=True)
        label = name + cells
        label.stylize_before(base_style + style)
        return label

    def _cells(self, branch: Branch, found: Sequence[Share]) -> Text:
        before, after = sum(share.source_bytes for share in found), sum(share.size_bytes for share in found)
        size = "tied" if found[0].module.tied and not after else size_change(before, after)
        if after == self._plan.tensor_bytes:
            size = total_change(self._plan)
        shapes = {share.module.shape for share in found} if branch.is_leaf else set()
        told = [own[0] for own in kinds(telling(found))]
        cells = (
            Text("×".join(map(str, shapes.pop())) if len(shapes) == 1 else "", "dim"),
            self._group(told),
            self._scheme(told),
            Text(size.rjust(_SIZE_WIDTH), "dim" if before == after else ""),
            self._sensitivity_cell(branch),
        )
        row = Text()
        for text, width in zip(cells, self._columns, strict=True):
            if width:
                text.truncate(width, overflow="ellipsis", pad=True)
                row.append(" ").append(text)
        return row

    def _sensitivity_cell(self, branch: Branch) -> Text:
        share = self._sensitivity and self._sensitivity.of(branch.module_sets)
        return Text(
            percent(share).rjust(_SENSITIVITY_WIDTH) if share else "",
            self.app.theme_variables["text-secondary"],
        )

    def _group(self, found: Sequence[Share]) -> Text:
        groups = sorted({group for share in found if (group := share.entry.choice.group) is not None})
        if len(groups) == 1 and self._columns.group > _LEAST_GROUP_WIDTH:
            return Text(one_line(group_label(self._plan.preset, groups[0])))
        if not groups and all(share.entry.choice.excluded_by for share in found):
            return Text("excluded", "dim italic")
        return Text(ranges_text(group + 1 for group in groups).replace(" ", ""), "dim")

    def _scheme(self, found: Sequence[Share]) -> Text:
        stored, planned = [share.module for share in found], [share.entry for share in found]
        if all(entry.action == "keep" for entry in planned):
            return self._spelt(stored, most=2)
        change = Text.assemble("→ ", self._spelt(planned, most=2))
        methods = {entry.how for entry in planned} - {""}
        if len(methods) == len({entry.label for entry in planned}) == 1:
            change.append(f" {methods.pop()}", "dim")
        whole = Text.assemble(self._spelt(stored, most=1), " ", change)
        return whole if whole.cell_len <= self._columns.scheme else change

    def _spelt(self, holders: Sequence[Module | ModulePlan], most: int) -> Text:
        """The one scheme in full, or else the formats if they are few."""
        schemes = {holder.label: holder.scheme for holder in holders}
        if len(schemes) > 1:
            schemes = {holder.format if holder.scheme else holder.label: holder.scheme for holder in holders}
            if not 1 < len(schemes) <= most:
                return Text("mixed", "italic")
        dark = self.app.current_theme.dark
        return Text(" + ").join(
            Text(name, scheme_colour(scheme, dark).hex) for name, scheme in sorted(schemes.items())
        )


def _is_central(branch: Branch) -> bool:
    """Whether it holds layers of the language model proper."""
    places = (module_set[0].place for module_set in branch.module_sets)
    return any(place.role in ROLES["linear"] and not place.mtp for place in places)
