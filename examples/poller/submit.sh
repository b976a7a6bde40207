#!/bin/sh
# Submits a task to a sandboxhub, follows its log, and unpacks its files into ./artifacts.
# Usage: SANDBOXHUB_API_KEY=... [HUB=http://127.0.0.1:8098] submit.sh task.json
# It needs curl and jq. docs/poller.md shows how to start a hub and a poller.
set -eu

hub() {
	path=$1
	shift
	# The key goes in by stdin, as other users can read a command's arguments.
	curl --silent --show-error --fail-with-body --no-buffer --header @- "${HUB:-http://127.0.0.1:8098}$path" "$@" <<-END
		Authorization: Bearer $SANDBOXHUB_API_KEY
	END
}

task=$(hub /v1/tasks --data-binary "@$1") || { echo "$task" >&2; exit 1; }
id=$(printf %s "$task" | jq -r .id)
hub "/v1/tasks/$id/log?follow=true"

task=$(hub "/v1/tasks/$id")
printf %s "$task" | jq -r 'select(.status != "success") | "\(.status): \(.error // "")\n" | halt_error(1)'
artifact=$(printf %s "$task" | jq -r '.artifact_id // ""')
if [ -n "$artifact" ]; then
	mkdir -p artifacts
	hub "/v1/artifacts/$artifact" | tar -xv -C artifacts
fi
