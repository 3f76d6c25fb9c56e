"""Objects that lead to each other travel however long their chain is, or fail with advice that fits."""

from checking import pool_in_a_folder, refused, same


class Node:
    def __init__(self, number):
        self.number, self.neighbours = number, []


class Hashed(Node):
    def __hash__(self):
        return self.number


def chain(length, kind=Node):
    nodes = [kind(number) for number in range(length)]
    for one, other in zip(nodes, nodes[1:]):
        one.neighbours.append(other)
        other.neighbours.append(one)
    return nodes


def in_sets():
    nodes = chain(4, Hashed)
    for node in nodes:
        node.neighbours = set(node.neighbours)
    return nodes


def last(node):
    while node.neighbours[-1].number > node.number:
        node = node.neighbours[-1]
    return node.number


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


NODES = chain(5000)
with pool_in_a_folder(2) as pool:
    same(list(pool.map(lambda node: (last(node), NODES.index(node)), NODES[:3])), [(4999, 0), (4999, 1), (4999, 2)])
    same(list(pool.map(last, NODES[:3])), [4999] * 3)
    same(list(pool.map(last, (node for node in NODES[:2] if abs(1)))), [4999] * 2)
    same(pool.submit(last, NODES[0]).result(), 4999)
    same(last(pool.submit(chain, 5000).result()[0]), 4999)

    refused(lambda: pool.submit(len, nested(200_000)).result(), "too deeply", "by index")
    refused(pool.submit(nested, 200_000).result, "too deeply", "by index")
    refused(pool.submit(len, in_sets()).result, "__hash__", "in lists")
    refused(pool.submit(in_sets).result, "__hash__", "in lists")
print("passed")
