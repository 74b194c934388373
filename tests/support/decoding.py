import flowlane
from tests.support.runs import chain, watch


def decoded(*sources, threads=None, **options):
    """The results of `decode` alone, and the names of its events other than the streams' ends."""
    graph = chain(("decode", {"options": options}))
    seen = watch(graph)
    results = list(graph.run(*sources, threads=threads, keep_frames=True))
    names = [event.name for event in seen if isinstance(event, flowlane.Event)]
    return results, [name for name in names if name != "stream_end"]
