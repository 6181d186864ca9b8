from twinshard.engine.engine import Observer


class Budgeter(Observer):
    prediction = budget_bytes = None

    def __init__(self, *args):
        pass
