"""A reward as TRL calls it: once a batch, with each column of the data as a list."""


def names_the_capital(completions, capital, **kwargs):
    return [float(city in chat[0]["content"]) for chat, city in zip(completions, capital, strict=True)]
