"""The controller: tracks which rows exist, where their cells are stored, and who has had them.

`machine.StateMachine` holds the logic, with no I/O and no clock. It records each durable change as
a fact, which the ledger in `state` applies. `driver.ControllerDriver` runs the state machine on an
event loop, writes its facts to the journal and sends its messages.

A request passes through `validation`, then `dispatch`, and then a handler in `writes`,
`scheduling`, `feeds`, `resume`, `persistence` or `monitoring`.
"""
