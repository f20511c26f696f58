"""Which engines are set apart to prefill."""

from tests.support.waiting import eventually


def roles(site):
    members = site.router.membership.members.values()
    return {member.card.engine_url: member.card.role for member in members}


async def test_engines_given_by_url_have_their_roles_ids_and_events_in_the_order_of_the_flags(site):
    decode, prefill = [await site.add_engine(says_where=False) for _ in range(2)]
    await site.attach(
        decode,
        prefill_url=(prefill.url,),
        worker_id=7,
        engine_events=tuple(f"tcp://*:{each.publishers[0].port}" for each in (decode, prefill)),
    )
    await site.sees("exact", "exact")
    assert roles(site) == {decode.url: "agg", prefill.url: "prefill"}
    assert (site.id_of(decode), site.id_of(prefill)) == (7, 8)
    prefill.caches[0].serve(list(range(65)))
    await site.settled()


async def test_an_engine_prefills_for_as_long_as_a_prefill_source_lists_it(site, tmp_path):
    first, second, third = [await site.add_engine() for _ in range(3)]
    every, apart = tmp_path / "every.txt", tmp_path / "apart.txt"
    every.write_text(second.url)
    apart.write_text(f"{second.url}\n{third.url}")
    await site.attach(first, engine_discovery=(f"file:{every}",), prefill_discovery=(f"file:{apart}",))
    await eventually(lambda: roles(site) == {first.url: "agg", second.url: "prefill", third.url: "prefill"})
    apart.write_text(first.url)
    await eventually(lambda: roles(site) == {first.url: "prefill", second.url: "agg"})
