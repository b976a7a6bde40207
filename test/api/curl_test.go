package api_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestWithCurlAndTar(t *testing.T) {
	c := serve(t, "")
	cmd := exec.CommandContext(t.Context(), "sh", "-euc", `
		api() { route=$1; shift; curl -sS --fail-with-body --noproxy '*' -H "Authorization: Bearer $KEY" -H "X-Runbox-Identity: $ID" "$URL$route" "$@"; }
		head -c 5000000 /dev/urandom >'data 文😀.bin'
		latin=$(printf 'caf\351'); echo latin >"$latin"; echo one >a.txt

		api /v1/files -F 'file=@data 文😀.bin' -H 'Transfer-Encoding: chunked'
		api /v1/files/batch -F files=@a.txt -F "files=@$latin" >/dev/null
		api /v1/exec -F files=@a.txt\;filename=b.txt -F 'command=cp files/* out' | grep -o '"exit_code":0'
		api /v1/exec -H 'Content-Type: application/json' -d '{"command":"cat out/b.txt"}' | grep -o '"stdout":"[^"]*"'
		echo 'print(6 * 7)' >main.py
		api /v1/run -F language=python -F code=@main.py -H 'Accept: text/event-stream' -N | grep -o '"stdout":"[^"]*"'

		api /v1/path -G --data-urlencode 'path=out/data 文😀.bin' -r 0-999999 -o resumed
		api /v1/path -G --data-urlencode 'path=out/data 文😀.bin' -C - -o resumed -w '%{http_code} %{size_download}\n'
		cmp resumed 'data 文😀.bin'
		api '/v1/path?path=out/b.txt' -OJ; cmp a.txt b.txt

		api '/v1/archive?path=out&path=files/a.txt' | tar -x
		for name in 'data 文😀.bin' "$latin" a.txt; do cmp "$name" "out/$name"; done
		ls files
		api /v1/workspace -X DELETE`)
	cmd.Dir = t.TempDir()
	cmd.Env = append(os.Environ(), "KEY="+c.Key, "ID="+c.id, "URL="+c.URL)
	equal(t, "the session", sandboxtest.Capture(t, cmd), sandboxtest.Output{Stdout: `{"path":"files/data 文😀.bin","name":"data 文😀.bin","size":5000000,"bytes":5000000}
"exit_code":0
"stdout":"one\n"
"stdout":"42\n"
206 4000000
a.txt
{"deleted":true}
`})
}
