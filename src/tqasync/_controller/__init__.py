"""The controller: tracks which rows exist, where their cells are stored, and who has had them.

`machine.StateMachine` holds the logic, with no I/O and no clock. It records each durable change as
a fact, which the ledger in `state` applies. `driver.ControllerDriver` runs the state machine on an
event loop, writes its facts to the journal and sends its messages.

`machine` routes each message to its check in `validation`, and then to a handler in `writes`,
`lookups`, `scheduling`, `feeds`, `resume`, `persistence` or `monitoring`. A request that must wait
is parked in a `sessions.WaitQueue`. `feed_interface` is all that the others need know of feeds.
"""
