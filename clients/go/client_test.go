package keylane_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"

	"keylane.invalid/keylane"
	pb "keylane.invalid/keylane/keylanepb"
	"keylane.invalid/keylane/keylanetest"
)

func TestBadOptionsAreRefused(t *testing.T) {
	f := newFixture(t)
	for _, config := range []keylane.Config{
		{Addresses: "localhost"}, {Addresses: "127.0.0.1:1,"}, {Addresses: "ftp://localhost:1"}, {Token: "a\nb"}, {Timeout: -1},
	} {
		f.fails(errorOf(keylane.NewClient(config)), keylane.ErrConfig)
	}
	client := f.connect(keylane.Config{Addresses: reserveAddress(t)})
	f.fails(errorOf(client.NewProducer("no spaces", keylane.ProducerConfig{})), keylane.ErrInvalid)
	f.fails(errorOf(client.NewProducer("q", keylane.ProducerConfig{DeliveryTimeout: time.Hour})), keylane.ErrConfig)
	for _, config := range []keylane.WorkerConfig{{Concurrency: -1}, {MaxInbox: 100_001}, {MinPriority: 10}, {Name: "\xff"}} {
		f.fails(errorOf(client.NewWorker("q", config)), keylane.ErrConfig)
	}
}

func TestAddressComesFromTheEnvironment(t *testing.T) {
	t.Setenv("KEYLANE_SERVER", keylanetest.Start(t, "--max-queues=1").Address)
	client := must(keylane.NewClient(keylane.Config{}))
	defer client.Close()
	must(client.Admin().CreateQueue(t.Context(), &pb.CreateQueueRequest{Queue: "first"}))
	if _, err := client.Admin().CreateQueue(t.Context(), &pb.CreateQueueRequest{Queue: "second"}); err == nil {
		t.Error("the server did not get its flag")
	}
}

func TestAdminCallsReturnPagesAndErrors(t *testing.T) {
	f := setUp(t, nil)
	f.push("k", 0, 1, 2, 3, 4)
	request, sizes := &pb.PeekRequest{Queue: "q", PageSize: 2}, []int{}
	for page, err := range keylane.Pages(f.ctx, f.admin.Peek, request) {
		f.ok(err)
		sizes = append(sizes, len(page.Events))
	}
	f.equal([]any{sizes, request.PageToken}, "[[2 2 1] ]")
	queues := 0
	list := func(ctx context.Context, request *pb.ListQueuesRequest, _ ...grpc.CallOption) (*pb.ListQueuesResponse, error) {
		return f.admin.ListQueues(ctx, &pb.ListQueuesRequest{PageSize: 1, PageToken: request.PageToken})
	}
	must(f.admin.CreateQueue(f.ctx, &pb.CreateQueueRequest{Queue: "second"}))
	for page, err := range keylane.Pages(f.ctx, list, nil) {
		f.ok(err)
		queues += len(page.Queues)
	}
	f.equal(queues, 2)
	f.fails(errorOf(f.admin.CreateQueue(f.ctx, &pb.CreateQueueRequest{Queue: "q"})), keylane.ErrQueueExists)
	f.fails(errorOf(f.admin.GetQueue(f.ctx, &pb.GetQueueRequest{Queue: "other"})), keylane.ErrQueueNotFound)
	f.fails(errorOf(f.admin.GetKey(f.ctx, &pb.GetKeyRequest{Queue: "q", Key: "\xff"})), keylane.ErrInvalid)
	ended, cancel := context.WithCancel(f.ctx)
	cancel()
	f.equal(errors.Is(errorOf(f.admin.ListQueues(ended, &pb.ListQueuesRequest{})), context.Canceled), true)
	f.server.Kill()
	failure := f.fails(errorOf(f.admin.PurgeQueue(f.ctx, &pb.PurgeQueueRequest{Queue: "q"})), keylane.ErrUnavailable)
	f.equal([]bool{failure.FateUnknown, strings.Contains(failure.Message, f.server.Address)}, "[false true]")
}

func TestAdminCallThatMayHaveTakenEffectIsNotRepeated(t *testing.T) {
	f := setUp(t, nil)
	relay, client := f.relay()
	relay.cutsAt.Store(new("the-key"))
	_, err := client.Admin().PurgeKey(f.ctx, &pb.PurgeKeyRequest{Queue: "q", Key: "the-key"})
	f.equal([]any{f.fails(err, keylane.ErrUnavailable).FateUnknown, relay.accepted.Load()}, "[true 1]")
	relay.cutsAt.Store(new("the-key"))
	must(client.Admin().GetKey(f.ctx, &pb.GetKeyRequest{Queue: "q", Key: "the-key"}))
	f.equal(relay.accepted.Load(), 3)
	relay.cutsAt.Store(new("the-key"))
	_, err = client.Admin().ResumeKey(f.ctx, &pb.ResumeKeyRequest{Queue: "q", Key: "the-key"})
	f.equal(f.fails(err, keylane.ErrUnavailable).FateUnknown, true)
}

func TestLossOfEachNodeInTurnLosesAndRepeatsNothing(t *testing.T) {
	f := newFixture(t)
	addresses := []string{reserveAddress(t), reserveAddress(t), reserveAddress(t)}
	members, nodes := strings.Join(addresses, ","), make([]*keylanetest.Server, 3)
	var starting sync.WaitGroup
	for n, address := range addresses {
		starting.Go(func() { nodes[n] = keylanetest.StartAt(t, address, "--cluster", members) })
	}
	starting.Wait()
	f.use(keylane.Config{Addresses: members, Timeout: timeout}, settings{"shards": "2"})
	f.equal(len(must(f.client.Cluster().GetCluster(f.ctx, &pb.GetClusterRequest{})).Members), 3)
	f.work(f.client, keylane.WorkerConfig{}, f.countInOrder)
	producer := f.producer(f.client, keylane.ProducerConfig{})
	for n := range 900 {
		sent := f.send(producer, fmt.Sprint(n%50), n/50)
		switch n % 300 {
		case 100:
			must(sent.Wait(f.ctx))
		case 200:
			nodes[n/300].Kill()
		case 299:
			f.ok(producer.Flush(f.ctx))
			f.waitUntilEmpty()
			nodes[n/300].Restart()
		}
	}
	for key := range 50 {
		f.equal(string(f.key(fmt.Sprint(key)).State), 18)
	}
}

// certificate returns a certificate for 127.0.0.1. Without an issuer, it is an authority's.
func certificate(name string, issuer *tls.Certificate) tls.Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{{127, 0, 0, 1}},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), BasicConstraintsValid: true, IsCA: issuer == nil}
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
}

func TestCertificatesAndTokensAreChecked(t *testing.T) {
	f := newFixture(t)
	save := func(text []byte) string {
		path := filepath.Join(t.TempDir(), "file")
		f.ok(os.WriteFile(path, text, 0o600))
		return path
	}
	savePEM := func(kind string, der []byte) string {
		return save(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
	}
	authority := certificate("authority", nil)
	own := certificate("server", &authority)
	tokens := "[[token]]\nname = 'all'\nsha256 = '%x'\nadmin = ['*']\n[[token]]\nname = 'reader'\nsha256 = '%x'\nread = ['*']\n"
	address := keylanetest.Start(t, "--tls-cert", savePEM("CERTIFICATE", own.Leaf.Raw),
		"--tls-key", savePEM("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(own.PrivateKey))),
		"--tls-client-ca", savePEM("CERTIFICATE", authority.Leaf.Raw),
		"--tokens", save(fmt.Appendf(nil, tokens, sha256.Sum256([]byte("all")), sha256.Sum256([]byte("reader"))))).Address
	mutual := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{certificate("client", &authority)}}
	mutual.RootCAs.AddCert(authority.Leaf)

	f.use(keylane.Config{Addresses: address, TLS: mutual, Token: "all\n"}, nil)
	f.push("k", 0)
	f.work(f.client, keylane.WorkerConfig{}, f.countInOrder)
	f.waitUntilEmpty()

	for _, config := range []keylane.Config{
		{Addresses: address}, {Addresses: "https://" + address}, {Addresses: address, TLS: &tls.Config{RootCAs: mutual.RootCAs}},
	} {
		config.Token = "all"
		f.fails(errorOf(f.connect(config).Admin().ListQueues(f.ctx, &pb.ListQueuesRequest{})), keylane.ErrUnavailable)
	}
	for token, kind := range map[string]keylane.Kind{"": keylane.ErrUnauthenticated, "reader": keylane.ErrForbidden} {
		client := f.connect(keylane.Config{Addresses: address, TLS: mutual, Token: token})
		sent := f.send(f.producer(client, keylane.ProducerConfig{}), "k", 0)
		f.equal(f.fails(errorOf(sent.Wait(f.ctx)), kind).FateUnknown, false)
		f.fails(receive(f, f.work(client, keylane.WorkerConfig{}, f.countInOrder).result), kind)
	}
}
