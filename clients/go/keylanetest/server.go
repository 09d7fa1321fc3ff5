// Package keylanetest starts a real Keylane server for a test.
//
//	server := keylanetest.Start(t)
//	client, err := keylane.NewClient(keylane.Config{Addresses: server.Address})
package keylanetest

import (
	"bufio"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// Server is a `keylane serve` process with a temporary data directory.
type Server struct {
	// Address is the HOST:PORT on which it listens.
	Address string

	t         testing.TB
	directory string
	flags     []string
	process   *exec.Cmd
}

// Start runs a server on a free port, and returns when it is ready. The server is killed when the test
// ends. The program is $KEYLANE_BINARY, or else `keylane` on the PATH.
func Start(t testing.TB, flags ...string) *Server {
	t.Helper()
	return StartAt(t, "127.0.0.1:0", flags...)
}

// StartAt is like [Start], for an address that must be known beforehand, as in a cluster.
func StartAt(t testing.TB, address string, flags ...string) *Server {
	t.Helper()
	s := &Server{Address: address, t: t, directory: t.TempDir(), flags: flags}
	t.Cleanup(s.Kill)
	s.Restart()
	return s
}

// Kill ends the server as a crash would. Its data stays.
func (s *Server) Kill() {
	if s.process != nil {
		_ = s.process.Process.Kill()
		_ = s.process.Wait()
		s.process = nil
	}
}

// Restart kills the server if it runs, and starts it with the same data and address.
func (s *Server) Restart() {
	s.t.Helper()
	s.Kill()
	log, err := os.OpenFile(filepath.Join(s.directory, "log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		s.t.Fatal(err)
	}
	defer log.Close()
	arguments := []string{"serve", "--data", filepath.Join(s.directory, "data"), "--http", "off", "--listen", s.Address}
	process := exec.Command(cmp.Or(os.Getenv("KEYLANE_BINARY"), "keylane"), append(arguments, s.flags...)...)
	// The developer's own settings must not reach a test.
	process.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "KEYLANE_") })
	process.Stderr = log
	output, err := process.StdoutPipe()
	if err = cmp.Or(err, process.Start()); err != nil {
		s.t.Fatalf("cannot start the server: %v: put `keylane` on the PATH, or set KEYLANE_BINARY to its path", err)
	}
	s.process = process
	defer time.AfterFunc(time.Minute, func() { _ = process.Process.Kill() }).Stop()
	line, _ := bufio.NewReader(output).ReadString('\n')
	if _, err := fmt.Sscanf(line, "keylane is listening on %s", &s.Address); err != nil {
		s.Kill()
		s.t.Fatalf("the server did not start:\n%s", s.Log())
	}
}

// Log returns what the server has logged.
func (s *Server) Log() string {
	text, _ := os.ReadFile(filepath.Join(s.directory, "log"))
	return string(text)
}
