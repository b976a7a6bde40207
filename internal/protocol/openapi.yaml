openapi: 3.0.3
info:
  title: sandboxd task protocol
  version: "1"
  description: >-
    A platform that feeds `sandboxd poll` implements the operations tagged `platform`.
    sandboxhub implements them all. docs/protocol.md gives the rules that go with them.
tags:
  - {name: platform, description: What a poller calls.}
  - {name: hub, description: What sandboxhub offers to those who submit tasks and to operators.}
security:
  - apiKey: []
paths:
  /v1/protocol:
    get:
      tags: [platform]
      operationId: hello
      summary: Name the protocol
      security: []
      responses:
        "200":
          description: The protocol and its version.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [protocol, version]
                properties:
                  protocol: {type: string, enum: [sandboxd-tasks]}
                  version: {type: integer, enum: [1]}
  /v1/pollers/{id}:
    put:
      tags: [platform]
      operationId: announce
      summary: Announce a poller, at its start and every 30 seconds
      security: [{runnerToken: []}]
      parameters:
        - {name: id, in: path, required: true, schema: {$ref: "#/components/schemas/PollerID"}}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                description: {type: string}
                tags: {$ref: "#/components/schemas/Tags"}
                concurrency: {type: integer}
                version: {type: string}
      responses:
        "204": {description: Noted.}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases:
    post:
      tags: [platform]
      operationId: claim
      summary: Wait for a task whose tags the poller all has
      security: [{runnerToken: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [poller_id]
              properties:
                poller_id: {$ref: "#/components/schemas/PollerID"}
                tags: {$ref: "#/components/schemas/Tags"}
                wait_seconds: {$ref: "#/components/schemas/Wait"}
      responses:
        "200":
          description: An offer. Unless it is started soon, the task is offered again.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Lease"}
        "204": {description: No task came.}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{lease}/start:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      tags: [platform]
      operationId: start
      summary: Ask for leave to run the code
      security: [{runnerToken: []}]
      responses:
        "204": {description: "The start is on disk, and this lease alone holds the task."}
        "410": {$ref: "#/components/responses/LeaseLost"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{lease}/renew:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      tags: [platform]
      operationId: renew
      summary: Extend the lease, then wait for a cancellation
      security: [{runnerToken: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                wait_seconds: {$ref: "#/components/schemas/Wait"}
      responses:
        "200":
          description: The lease lasts for ttl_seconds from the request's arrival.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [canceled]
                properties:
                  canceled: {type: boolean}
        "410": {$ref: "#/components/responses/LeaseLost"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{lease}/log:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    put:
      tags: [platform]
      operationId: appendLog
      summary: Add up to 512 KiB to the log
      security: [{runnerToken: []}]
      parameters:
        - name: offset
          in: query
          required: true
          description: Where the body starts in the log. Bytes that are there already are skipped; a gap is 409.
          schema: {type: integer, format: int64, minimum: 0}
      requestBody:
        required: true
        content:
          application/octet-stream:
            schema: {type: string, format: binary}
      responses:
        "204": {description: Stored.}
        "410": {$ref: "#/components/responses/LeaseLost"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{lease}/artifact:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    put:
      tags: [platform]
      operationId: putArtifact
      summary: Store the attempt's files, in place of an earlier upload
      security: [{runnerToken: []}]
      requestBody:
        required: true
        content:
          application/x-tar:
            schema: {type: string, format: binary}
      responses:
        "204": {description: Stored whole.}
        "410": {$ref: "#/components/responses/LeaseLost"}
        default: {$ref: "#/components/responses/Error"}
  /v1/leases/{lease}/finish:
    parameters: [{$ref: "#/components/parameters/Lease"}]
    post:
      tags: [platform]
      operationId: finish
      summary: End the attempt
      security: [{runnerToken: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [status]
              properties:
                status: {type: string, enum: [success, failed, canceled]}
                exit_code: {type: integer, description: Absent if the code did not run to an end.}
                error: {type: string, maxLength: 8192}
                interrupted: {type: boolean, description: "The poller ended the attempt, so a task with retries may run again."}
      responses:
        "204": {description: "Recorded, by this call or an earlier one."}
        "410": {$ref: "#/components/responses/LeaseLost"}
        default: {$ref: "#/components/responses/Error"}
  /v1/tasks:
    post:
      tags: [hub]
      operationId: submit
      summary: Queue a task
      parameters:
        - name: Idempotency-Key
          in: header
          description: A repeat gives the first call's task while that is retained. Another body under the same key is 409.
          schema: {type: string, maxLength: 256}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [command]
              properties:
                command: {type: string, description: The source code.}
                variables: {$ref: "#/components/schemas/Variables"}
                tags: {$ref: "#/components/schemas/Tags"}
                timeout_seconds: {type: number, minimum: 0, maximum: 86400}
                retries: {type: integer, minimum: 0, maximum: 10, description: Further attempts after a poller was lost or stopped.}
      responses:
        "201": {$ref: "#/components/responses/State"}
        default: {$ref: "#/components/responses/Error"}
    get:
      tags: [hub]
      operationId: listTasks
      summary: List tasks, the latest change first
      parameters:
        - {name: status, in: query, schema: {$ref: "#/components/schemas/Status"}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
        - {name: cursor, in: query, description: The `next` of the page before., schema: {type: string}}
      responses:
        "200":
          description: A page. It can be short, or empty, and still have a next one.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [tasks]
                properties:
                  tasks: {type: array, items: {$ref: "#/components/schemas/State"}}
                  next: {type: string}
        default: {$ref: "#/components/responses/Error"}
  /v1/tasks/{id}:
    parameters: [{$ref: "#/components/parameters/ID"}]
    get:
      tags: [hub]
      operationId: getTask
      summary: Read a task, or wait for its final status
      parameters:
        - {name: wait, in: query, schema: {$ref: "#/components/schemas/Wait"}}
      responses:
        "200": {$ref: "#/components/responses/State"}
        default: {$ref: "#/components/responses/Error"}
  /v1/tasks/{id}/log:
    parameters: [{$ref: "#/components/parameters/ID"}]
    get:
      tags: [hub]
      operationId: getLog
      summary: Read the log of the latest attempt
      parameters:
        - {name: offset, in: query, description: Bytes to skip., schema: {type: integer, format: int64, minimum: 0}}
        - {name: follow, in: query, description: Keep sending until the task is final., schema: {type: boolean}}
      responses:
        "200":
          description: The log. A reply that could not be completed is cut off, never ended cleanly.
          content:
            text/plain:
              schema: {type: string}
        default: {$ref: "#/components/responses/Error"}
  /v1/tasks/{id}/cancel:
    parameters: [{$ref: "#/components/parameters/ID"}]
    post:
      tags: [hub]
      operationId: cancel
      summary: Cancel a task, waiting up to 5 seconds for its poller to stop it
      responses:
        "200": {$ref: "#/components/responses/State"}
        default: {$ref: "#/components/responses/Error"}
  /v1/artifacts/{id}:
    parameters: [{$ref: "#/components/parameters/ID"}]
    get:
      tags: [hub]
      operationId: getArtifact
      summary: Download a task's files
      responses:
        "200":
          description: A tar, named from ARTIFACT_DIR.
          content:
            application/x-tar:
              schema: {type: string, format: binary}
        default: {$ref: "#/components/responses/Error"}
  /v1/pollers:
    get:
      tags: [hub]
      operationId: listPollers
      summary: List the pollers heard from in the last 90 seconds
      responses:
        "200":
          description: The pollers, by id.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [pollers]
                properties:
                  pollers:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      required: [id, description, tags, concurrency, version, seen_at]
                      properties:
                        id: {$ref: "#/components/schemas/PollerID"}
                        description: {type: string}
                        tags: {$ref: "#/components/schemas/Tags"}
                        concurrency: {type: integer}
                        version: {type: string}
                        seen_at: {type: string, format: date-time}
        default: {$ref: "#/components/responses/Error"}
  /health:
    get:
      tags: [hub]
      operationId: health
      summary: Check that the hub reaches its store
      security: []
      responses:
        "200":
          description: It does.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [status, version]
                properties:
                  status: {type: string, enum: [healthy]}
                  version: {type: string}
        default: {$ref: "#/components/responses/Error"}
  /metrics:
    get:
      tags: [hub]
      operationId: metrics
      summary: Read this hub's metrics
      responses:
        "200":
          description: Prometheus text.
          content:
            text/plain:
              schema: {type: string}
        default: {$ref: "#/components/responses/Error"}
  /openapi.yaml:
    get:
      tags: [hub]
      operationId: openapi
      summary: Read this file
      security: []
      responses:
        "200":
          description: This file.
          content:
            application/yaml:
              schema: {type: object}
components:
  securitySchemes:
    apiKey: {type: http, scheme: bearer, description: SANDBOXHUB_API_KEY}
    runnerToken: {type: http, scheme: bearer, description: "The poller's `token`; for the hub, SANDBOXHUB_RUNNER_TOKEN"}
  parameters:
    ID: {name: id, in: path, required: true, schema: {type: string}}
    Lease: {name: lease, in: path, required: true, schema: {type: string}}
  responses:
    State:
      description: The task.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/State"}
    LeaseLost:
      description: The lease is unknown, has run out, or was replaced. The poller kills the task and reports nothing.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
    Error:
      description: A refusal. 429 and 5xx are worth another try.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
  schemas:
    Error:
      type: object
      additionalProperties: false
      required: [error, message]
      properties:
        error:
          type: string
          enum: [bad_request, unauthorized, not_found, method_not_allowed, conflict, lease_lost, too_large, queue_full, unavailable]
        message: {type: string}
    Status: {type: string, enum: [pending, running, success, failed, canceled]}
    PollerID: {type: string, pattern: "^[A-Za-z0-9_-]{1,64}$"}
    Wait: {type: number, minimum: 0, description: The most seconds to hold the reply. The hub stops at 300.}
    Tags:
      type: array
      maxItems: 16
      description: Compared without regard to letter case.
      items: {type: string, minLength: 1, maxLength: 64}
    Variables:
      type: array
      maxItems: 256
      description: Of two with the same name, the later one counts.
      items:
        type: object
        additionalProperties: false
        required: [name]
        properties:
          name: {type: string}
          value: {type: string}
          secret: {type: boolean, description: Mask the value in the log and the error text.}
    Lease:
      type: object
      additionalProperties: false
      required: [id, ttl_seconds, max_log_bytes, max_artifact_bytes, task_id, task]
      properties:
        id: {type: string, description: Unguessable and new for each offer.}
        ttl_seconds: {type: number, minimum: 1}
        max_log_bytes: {type: integer, format: int64, minimum: 1024}
        max_artifact_bytes: {type: integer, format: int64, minimum: 1, description: The size of the tar.}
        task_id: {type: string}
        task:
          type: object
          additionalProperties: false
          required: [command]
          properties:
            command: {type: string}
            variables: {$ref: "#/components/schemas/Variables"}
            timeout_seconds: {type: number}
    State:
      type: object
      additionalProperties: false
      required: [id, status, exit_code, tags, attempts, created_at]
      properties:
        id: {type: string}
        status: {$ref: "#/components/schemas/Status"}
        exit_code: {type: integer, nullable: true}
        error: {type: string}
        artifact_id: {type: string}
        tags: {$ref: "#/components/schemas/Tags"}
        attempts: {type: integer, description: How many times the task was started.}
        poller_id: {$ref: "#/components/schemas/PollerID"}
        created_at: {type: string, format: date-time}
        started_at: {type: string, format: date-time}
        finished_at: {type: string, format: date-time}
