def even(completion_ids, **_):
    return [0.1 * (len(ids) % 2) for ids in completion_ids]
