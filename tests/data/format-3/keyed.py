def reward(completions, api_key, scale):
    return [scale * len(text) for text in completions]
