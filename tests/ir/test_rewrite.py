from teenyc.ir.rewrite import Rewriter, remove_dead_code
from teenyc.ir.text import print_function
from teenyc.ir.verify import verify
from tests.ir.samples import kernel


def assert_cleans_to(before, after):
    function = kernel(before)
    remove_dead_code(function)
    verify(function)
    assert print_function(function) == print_function(kernel(after))


def test_unused_values_and_plain_loads_go_but_effects_stay():
    effects = """
        %polled: i32 = load %x, %c, %n volatile=true
        %old: i32 = atomic %x, %n, %c kind=add
        assume %c
    """
    assert_cleans_to("%a: i32 = load %x, %c, %n\n%b: i32 = add %a, %a" + effects, effects)


def test_a_carried_value_that_only_feeds_itself_goes():
    assert_cleans_to(
        """
        %dead: i32, %live: i32 = for %n, %n, %n, %n (%i: i32, %d: i32, %l: i32) {
            %d2: i32 = add %d, %l
            %l2: i32 = add %l, %i
            yield %d2, %l2
        }
        store %x, %live, %c
        """,
        """
        %live: i32 = for %n, %n, %n (%i: i32, %l: i32) {
            %l2: i32 = add %l, %i
            yield %l2
        }
        store %x, %live, %c
        """,
    )


def test_a_while_loop_keeps_what_its_condition_and_its_effects_need():
    body = """
        %a: i32, %b: i32 = while %n, %n (%i: i32, %j: i32) {
            %more: bool = lt %i, %n
            yield %more
        } do (%i2: i32, %j2: i32) {
            barrier
            yield %j2, %n
        }
    """
    assert_cleans_to(body, body)


def test_a_branch_without_effects_goes():
    assert_cleans_to("%a: i32 = if %c {\nyield %n\n} else {\nyield %n\n}\nbarrier", "barrier")


def test_copying_folds_constant_branches_and_leaves_its_input_alone():
    function = kernel("""
        %one: i32 = const value=1
        %never: bool = lt %one, %one
        if %never {
            barrier
        } else {
            %same: i32 = mul %n, %one
            store %x, %same, %c
        }
    """)
    before = print_function(function)
    assert print_function(Rewriter().run(function)) == print_function(kernel("store %x, %n, %c"))
    assert print_function(function) == before
