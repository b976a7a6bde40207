package interp

import (
	"slices"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

type (
	testCase = sandboxtest.Case
	source   = sandboxtest.Source
)

func expect(stdin, stdout string) testCase { return testCase{Stdin: stdin, ExpectedStdout: &stdout} }

func verdicts(t *testing.T, reply sandboxtest.Reply, want ...string) {
	t.Helper()
	var got []string
	for _, c := range reply.Cases {
		got = append(got, c.Verdict)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("verdicts are %v, want %v\n%v", got, want, reply)
	}
}

func TestCompiledLanguages(t *testing.T) {
	server := sandboxtest.New(t, "").Serve()
	for _, job := range []request{
		{Language: "c", Code: "#include <stdio.h>\n#include \"lib/twice.h\"\nint main() { int n; scanf(\"%d\", &n); printf(\"%d\\n\", twice(n)); }", Sources: []source{
			{Path: "lib/twice.h", Content: "int twice(int);"}, {Path: "lib/-o twice.c", Content: "#include <math.h>\nint twice(int n) { return sqrt(4.0 * n * n); }"},
		}},
		{Language: "C++", Code: "#include <cstdio>\n#include \"twice.hpp\"\nint main() { int n; std::scanf(\"%d\", &n); std::printf(\"%d\\n\", Twice{n}.get()); }", Sources: []source{
			{Path: "twice.hpp", Content: "struct Twice { int n; int get(); };"}, {Path: "twice.cc", Content: "#include \"twice.hpp\"\nint Twice::get() { return 2 * n; }"},
		}},
		{Language: "java", Code: "public class Main { public static void main(String[] a) { System.out.println(lib.Twice.of(new java.util.Scanner(System.in).nextInt()) * Runtime.getRuntime().availableProcessors()); } }", Sources: []source{
			{Path: "lib/Twice.java", Content: "package lib; public class Twice { public static int of(int é) { return 2 * é; } }"},
		}},
	} {
		t.Run(job.Language, func(t *testing.T) {
			server := server.For(t)
			job.Stdin = "21"
			if reply := server.Run(sandboxtest.Identity(t), job); reply.Stdout != "42\n" || reply.Stderr != "" {
				t.Errorf("in a workspace: %v", reply)
			}
			job.Stdin, job.Cases = "", []testCase{expect("1", "2"), expect("2", "5"), {Stdin: "3"}}
			verdicts(t, server.Run("", job), "accepted", "wrong_answer", "completed")

			job.Code += "}"
			if reply := server.Run("", job); reply.Reason != "compile_failed" || !strings.Contains(reply.Stderr, "error") || len(reply.Cases) != 0 {
				t.Errorf("bad syntax gave %v", reply)
			}
		})
	}
}

func TestLimitsHoldForEachCase(t *testing.T) {
	job := request{Language: "c", Memory: "32m", CPUSeconds: 0.3, TimeoutSeconds: 3, PidsLimit: 8, Code: `#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
int main(int argc, char **argv) {
	char *volatile p;
	switch (argv[1][0]) {
	case 'm': for (;;) p = memset(malloc(1 << 20), 1, 1 << 20);
	case 'b': p = malloc(20 << 20); memset(p, 1, 20 << 20); if (write(2, p, 1) < 0) return 1; break;
	case 'c': for (;;) p = 0;
	case 's': pause();
	case 'f': for (int pid; (pid = fork()) >= 0;) if (!pid) pause(); return 1;
	case 'a': abort();
	}
	puts("ok");
}`}
	for _, what := range []string{"memory", "big", "ok", "cpu", "sleep", "fork", "abort", "ok"} {
		c := expect("", "ok\n")
		c.Args = []string{what}
		job.Cases = append(job.Cases, c)
	}
	reply := sandboxtest.New(t, "").Serve().Run("", job)
	verdicts(t, reply, "memory_limit", "accepted", "accepted", "time_limit", "time_limit", "other_limit", "runtime_error", "accepted")
	if c := reply.Cases; c[1].MemoryPeakBytes < 19<<20 || c[2].MemoryPeakBytes > 4<<20 || c[3].CPUMS < 300 || c[4].CPUMS > 100 || c[6].ExitCode != 134 {
		t.Errorf("the cases were metered as %+v", c)
	}
}

func TestCasesStartClean(t *testing.T) {
	server := sandboxtest.New(t, "").Serve()
	for _, place := range []string{"left", "artifacts/left", "/tmp/left", "/dev/shm/left", "/left", "/etc/hosts", "data"} {
		c := expect("secret input", "0\ngiven")
		c.Args = []string{place}
		verdicts(t, server.Run("", request{
			Language: "bash", Sources: []source{{Path: "data", Content: "given"}}, Cases: []testCase{c, c, c},
			Code: `cat $1 2>/dev/null | grep -c 'secret in'; cat data; cat >>$1; sleep 1000 &`,
		}), "accepted", "accepted", "accepted")
	}
}

func TestCasesKeepTheirSecrets(t *testing.T) {
	// The case's own input is the control: it is found in the same way.
	reply := sandboxtest.New(t, "").Serve().Run("", request{
		Language: "bash", Cases: []testCase{expect("canary-own", "canary-expected"), expect("canary-other", "")},
		Code: `cat >/tmp/own; grep -rhoas 'canary-[a-z]\+' /workspace /tmp /dev/shm /etc /code /.sandboxd /proc/[0-9]*/environ /proc/[0-9]*/cmdline | sort -u`,
	})
	if len(reply.Cases) != 2 || reply.Cases[0].Stdout != "canary-own\n" || reply.Cases[1].Stdout != "canary-other\n" {
		t.Errorf("got %v", reply)
	}
}

func TestComparisonIsOfTheWholeOutput(t *testing.T) {
	server := sandboxtest.New(t, "").Serve()
	long := strings.Repeat("0123456789\n", 50_000)
	middle := []byte(long)
	middle[len(long)/2+1] = 'x'
	job := request{Language: "bash", Code: "cat", Cases: []testCase{expect(long, long), expect(long, string(middle)), expect("a \nb\n\n", "a\r\nb"), expect("a b", "a  b")}}
	reply := server.Run("", job)
	verdicts(t, reply, "accepted", "wrong_answer", "accepted", "wrong_answer")
	if !reply.Cases[0].StdoutTruncated {
		t.Error("the long output was not cut, so it shows nothing")
	}
	job.Exact = true
	verdicts(t, server.Run("", job), "accepted", "wrong_answer", "wrong_answer", "wrong_answer")
}

func TestLanguageFromConfiguration(t *testing.T) {
	server := sandboxtest.New(t, `languages:
  awk:
    aliases: [gawk]
    image: `+sandboxtest.Image(t, "shell")+`
    file: main.awk
    compile: cat {sources} >all
    run: awk -f {dir}/all
    env: {UNIT: cm}`).Serve()
	reply := server.Run("", request{
		Language: "GAWK", Code: "{ print twice($1) ENVIRON[\"UNIT\"] }\n", Stdin: "4",
		Sources: []source{{Path: "it's $(touch x).awk", Content: "function twice(n) { return 2 * n }"}},
	})
	if reply.Stdout != "8cm\n" {
		t.Errorf("got %v", reply)
	}
}

func TestCasesCannotFillTheDiskWithSparseFiles(t *testing.T) {
	const sparse = "languages: {bash: {compile: 'for i in 1 2 3 4 5 6; do truncate -s 15M $i; done #'}}"
	reply := sandboxtest.New(t, "disk_limit: 16MiB\n"+sparse).Serve().Run("", request{Language: "sh", Code: "true", Cases: []testCase{{}}})
	if reply.Reason != "disk" || len(reply.Cases) != 0 {
		t.Errorf("got %v", reply)
	}
}
